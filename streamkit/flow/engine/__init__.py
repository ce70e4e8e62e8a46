"""What a run is made of.

A `Graph` holds a `Node`, with one task, for each source and stage. Bounded `Link`s join the nodes.
On a link travel `Parcel`s, which are items with the origin of each row, and `Mark`s, such as the
end of a source. Each node has a `Ledger`, in which every frame that enters gets one outcome.
"""
