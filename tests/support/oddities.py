"""Makes videos that are legal, or nearly, but unusual."""

import struct
from fractions import Fraction

import av
from av.bitstream import BitStreamFilterContext

from tests.support.clips import CODINGS, write_moving
from tests.support.media import ffmpeg


def _insert(data, parents, at, new, old_size=0):
    """Replace bytes in an MP4 whose index is last, and correct the sizes of the boxes around."""
    data = bytearray(data)
    data[at : at + old_size] = new
    for name in parents:
        start = data.rindex(name, 0, at + 8) - 4
        size = int.from_bytes(data[start : start + 4]) + len(new) - old_size
        data[start : start + 4] = size.to_bytes(4)
    return bytes(data)


def two_edits(folder, name):
    """An MP4 that shows 0.4 to 2.4 s of a clip, and then 4.2 to 8.2 s."""
    options = {"x264-params": CODINGS[name][1]["x264-params"].replace("keyint=12", "keyint=24")}
    data = write_moving(folder / name, frames=250, options=options).read_bytes()
    at = data.rindex(b"elst") - 4
    size, delay = int.from_bytes(data[at : at + 4]), int.from_bytes(data[at + 20 : at + 24])
    scale = int.from_bytes(data[data.rindex(b"mvhd") + 16 :][:4])
    edits = [(2 * scale, delay + 5120), (4 * scale, delay + 53760)]
    box = struct.pack(">I4sII", 40, b"elst", 0, 2)
    box += b"".join(struct.pack(">III", *edit, 1 << 16) for edit in edits)
    path = folder / "edits.mp4"
    path.write_bytes(_insert(data, [b"moov", b"trak", b"edts"], at, box, size))
    return path


def with_clean_aperture(whole, left, top, width, height):
    """A copy of a 96x64 MP4 that says to show only this part of each picture."""
    data, path = whole.read_bytes(), whole.with_name("cropped.mp4")
    centre = 2 * left + width - 96, 2, 2 * top + height - 64, 2
    box = struct.pack(">I4s8i", 40, b"clap", width, 1, height, 1, *centre)
    parents = [b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1"]
    path.write_bytes(_insert(data, parents, data.rindex(b"avcC") - 4, box))
    return path


def tiled_photo(folder):
    """A HEIF photo of 128x128 in four tiles, as phones store theirs (ISO/IEC 23008-12, 6.6.2.3)."""
    coding = ["-c:v", "libx265", "-x265-params", "log-level=none", "-frames:v", 1]
    ffmpeg("-f", "lavfi", "-i", "testsrc2=s=64x64", *coding, video := folder / "tile.mp4")
    with av.open(str(video)) as container:
        config = container.streams.video[0].codec_context.extradata
        tile = bytes(next(container.demux()))

    def box(kind, form, *values, inner=()):
        body = struct.pack(f">{form}", *values) + b"".join(inner)
        return struct.pack(">I4s", 8 + len(body), kind) + body

    # Items 1 to 4 are the tiles, and item 5 is their grid.
    grid, start = (
        struct.pack(">4B2H", 0, 0, 1, 1, 128, 128),
        box(b"ftyp", "4sI4s", b"heic", 0, b"mif1"),
    )
    at, tiles = len(start) + 8, range(1, 5)
    places = [struct.pack(">3H2I", n, 0, 1, at + len(grid), len(tile)) for n in tiles]
    places.append(struct.pack(">3H2I", 5, 0, 1, at, len(grid)))
    items = [box(b"infe", "B3x2H4sx", 2, n, 0, b"hvc1" if n < 5 else b"grid") for n in range(1, 6)]
    sizes = [box(b"ispe", "4x2I", side, side) for side in (64, 128)]
    uses = [struct.pack(">H3B", n, 2, 0x81, 2) for n in tiles] + [struct.pack(">H2B", 5, 1, 3)]
    properties = box(b"ipco", "", inner=[box(b"hvcC", "", inner=[config]), *sizes])
    meta = [
        box(b"hdlr", "8x4s13x", b"pict"),
        box(b"pitm", "4xH", 5),
        box(b"iinf", "4xH", 5, inner=items),
        box(b"iloc", "4xBxH", 0x44, 5, inner=places),
        box(b"iref", "4x", inner=[box(b"dimg", "6H", 5, 4, *tiles)]),
        box(b"iprp", "", inner=[properties, box(b"ipma", "4xI", 5, inner=uses)]),
    ]
    data = start + box(b"mdat", "", inner=[grid, tile]) + box(b"meta", "4x", inner=meta)
    (path := folder / "tiled.heic").write_bytes(data)
    return path


def new_headers_once(folder, suffix, first_has_headers):
    """400 frames of H.264 at 5 a second. Frame 200 brings new parameter sets, and no other does."""
    halves = [folder / "first.mp4", folder / "second.mp4"]
    for half, cabac in zip(halves, (1, 0), strict=True):
        settings = f"keyint=12:scenecut=0:bframes=0:cabac={cabac}:crf={20 + 8 * cabac}"
        ffmpeg("-f", "lavfi", "-i", "testsrc2=s=64x48:r=5:d=40", "-x264-params", settings, half)
    path, count = folder / f"headers.{suffix}", 0
    with av.open(str(path), "w") as output:
        for half in halves:
            with av.open(str(half)) as source:
                video = source.streams.video[0]
                if not count:
                    stream = output.add_stream_from_template(video, opaque=True)
                headers = _parameter_sets(video.codec_context.extradata)
                headers = headers if count or first_has_headers else b""
                for old in source.demux(video):
                    if old.size:
                        packet, headers = av.Packet(headers + bytes(old)), b""
                        packet.pts = packet.dts = count
                        packet.time_base, packet.duration = Fraction(1, 5), 1
                        packet.stream, packet.is_keyframe = stream, old.is_keyframe
                        output.mux(packet)
                        count += 1
    return path


def _parameter_sets(avcc):
    sps_end = 8 + int.from_bytes(avcc[6:8])
    pps = avcc[sps_end + 3 :][: int.from_bytes(avcc[sps_end + 1 : sps_end + 3])]
    return b"".join(len(unit).to_bytes(4) + unit for unit in (avcc[8:sps_end], pps))


def hidden_frames(folder, suffix):
    """200 frames of VP9, whose hidden reference frames are packets of their own."""
    packed, path = folder / "packed.webm", folder / f"hidden.{suffix}"
    coding = ["-f", "lavfi", "-i", "testsrc2=s=128x96:d=8", "-c:v", "libvpx-vp9", "-g", 40]
    coding += ["-b:v", "100k", "-auto-alt-ref", 1, "-lag-in-frames", 16, "-cpu-used", 4]
    coding += ["-passlogfile", folder / "log"]
    ffmpeg(*coding, "-pass", 1, "-f", "null", "-")
    ffmpeg(*coding, "-pass", 2, packed)
    no_repacking = {"fflags": "-autobsf"}
    with av.open(str(packed)) as old, av.open(str(path), "w", options=no_repacking) as new:
        stream = new.add_stream_from_template(old.streams.video[0], opaque=True)
        split = BitStreamFilterContext("vp9_superframe_split", old.streams.video[0])
        for whole in old.demux():
            if not whole.size:
                break
            pts, is_key, parts = whole.pts, whole.is_keyframe, split.filter(whole)
            for n, part in enumerate(parts, 1):
                packet = av.Packet(bytes(part))
                packet.pts = packet.dts = pts - (len(parts) - n)
                packet.time_base, packet.is_keyframe = Fraction(1, 1000), is_key and n == 1
                packet.stream, packet.duration = stream, 40
                new.mux(packet)
    return path


def spliced_hevc(folder, suffix):
    """Open GOPs of HEVC, with an end of sequence before one of the keyframes."""
    whole = write_moving(folder / f"whole.{suffix}", frames=300, coding="hevc-open.ts")
    end = (b"\0\0\0\1" if suffix == "ts" else b"\0\0\0\2") + b"\x48\1"
    with av.open(str(whole)) as container:
        before = [n for n, packet in enumerate(container.demux()) if packet.is_keyframe][8] - 1
    return _rewrite(whole, "spliced", lambda n, packet: bytes(packet) + end * (n == before))


def moved_pid(folder, *second_options):
    """A transport stream whose video moves to another PID, and its two halves."""
    halves = [folder / "first.ts", folder / "second.ts"]
    moved = ["-mpegts_start_pid", 512, "-tables_version", 1, "-output_ts_offset", 2.48]
    for half, hue, options in zip(halves, (0, 90), ([], [*moved, *second_options]), strict=True):
        source = ["-f", "lavfi", "-i", f"testsrc2=s=64x48:d=2.4,hue=h={hue}"]
        ffmpeg(*source, "-c:v", "libx264", "-g", 10, *options, half)
    path = folder / "moved.ts"
    path.write_bytes(b"".join(half.read_bytes() for half in halves))
    return path, halves


def rotated_by_sei(plain):
    """A copy of an H.264 clip whose keyframes say to turn it a quarter, anticlockwise."""
    # The unit is an SEI of type 47: no cancel, no flips, 90 degrees, and "until further notice".
    sei = b"\x06\x2f\x03\x08\x00\x09\x80"
    is_mp4 = plain.suffix == ".mp4"
    unit = (len(sei).to_bytes(4) if is_mp4 else b"\0\0\1") + sei

    def with_sei(_, packet):
        data = bytes(packet)
        at = 0 if is_mp4 else data.find(b"\0\0\1\x65")
        return data[:at] + unit + data[at:] if packet.is_keyframe else data

    return _rewrite(plain, "rotated", with_sei)


def _rewrite(source, stem, change):
    """Copy a clip, with `change(n, packet)` as the bytes of each packet."""
    path = source.with_stem(stem)
    with av.open(str(source)) as old, av.open(str(path), "w") as new:
        stream = new.add_stream_from_template(old.streams.video[0], opaque=True)
        for n, stored in enumerate(old.demux()):
            if stored.size:
                packet = av.Packet(change(n, stored))
                for name in ("pts", "dts", "duration", "time_base", "is_keyframe"):
                    setattr(packet, name, getattr(stored, name))
                packet.stream = stream
                new.mux(packet)
    return path
