"""A value that a source leaves for later stages, if one of them wants it."""

from streamkit import Map, Merge, Producer, Stage


class Wanted:
    pass


class Sharing(Producer):
    def __init__(self, label):
        self.label = label

    async def work(self, context):
        if context.may_be_offered(Wanted):
            context.share("outdated")
            context.share(self.label)
        for _ in range(2):
            await context.emit(self.label)


class Finding(Stage):
    def __init__(self, *, asks):
        self.asks = asks

    async def work(self, context):
        if self.asks:
            context.offer(Wanted(), moves=False)
        await context.map(lambda item: (item, context.shared(str), context.shared(int)))


async def test_each_item_leads_to_the_latest_value_of_its_own_source():
    pipeline = Merge(Sharing("a"), Sharing("b")) | Map(str.upper) | Finding(asks=True)
    assert sorted(await pipeline.collect()) == [("A", "a", None)] * 2 + [("B", "b", None)] * 2


async def test_a_source_can_tell_that_no_later_stage_asks():
    assert await (Sharing("a") | Finding(asks=False)).collect() == [("a", None, None)] * 2
