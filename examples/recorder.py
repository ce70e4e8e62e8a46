"""Record and restream cameras. Where something moves, track objects, save clips and log events."""

import argparse
import asyncio
import re
import signal

from detect_objects import detector, new_tracker
from export_model import model_folder, plain_errors

import stages
from streamkit import FlatMap, Merge, PerSource, Tee, When


def new_objects(camera, clips):
    """Return a stage that tracks one camera's objects, and emits an event for each new one."""
    tracker, newest = new_tracker(), -1

    def track(pair):
        nonlocal newest
        frame, found = pair
        if found is None:  # Nothing moved, so the model did not look.
            return
        boxes = tracker.update(found.to_supervision(), timestamp=frame.info.time)
        if (boxes.tracker_id >= 0).any():  # An object has -1 until it is confirmed.
            clips.trigger(frame)
        for box, _, score, _, number, data in boxes[boxes.tracker_id > newest]:
            newest = max(newest, number)
            event = {"camera": camera, "wall_time": frame.info.wall_time, "track": number}
            yield event | {"label": data["class_name"], "score": score, "box": box}

    return FlatMap(track)


def camera_system(camera, model, folder, restream, days):
    clips = stages.ClipSink(f"{folder}/clips", before=5, after=5, keep=days * 86400)
    live = f"{restream}/{{}}" if restream else f"{folder}/live/{{}}.m3u8"
    inputs = [
        stages.Demux(url, name=name, reconnect=True)  # This is the camera's only connection.
        | Tee(stages.SegmentSink(f"{folder}/recordings", seconds=60, keep=days * 86400))
        | Tee(clips)
        | Tee(stages.StreamSink(live.replace("{}", re.sub(r"[^\w-]", "_", name))))
        | stages.DecodePackets(fps=5, motion=stages.Motion())
        for name, url in camera
    ]
    skip = {"on_error": "skip"}  # No failure of a camera or of the model ends a recording.
    find = detector(model_folder(model), size=(640, 360), threshold=0.8).configure(**skip)
    follow = PerSource(lambda name: new_objects(name, clips).configure(**skip))
    log = stages.JsonLinesSink(f"{folder}/events.jsonl", append=True).configure(**skip)
    return Merge(*inputs, latest=True, **skip) | When(stages.is_moving, find) | follow | log


async def serve(pipeline):
    async def print_events():
        async for event in run.events():
            print(event.source or event.stage, event.kind, event.message, flush=True)

    async with pipeline.open() as run:
        printing, stop = asyncio.create_task(print_events()), asyncio.Future()
        for number in (signal.SIGTERM, signal.SIGINT):  # Windows' loop has no add_signal_handler.
            signal.signal(number, lambda *_: stop.get_loop().call_soon_threadsafe(stop.cancel))
        await asyncio.wait([printing, stop], return_when=asyncio.FIRST_COMPLETED)
        await run.drain(timeout=8)  # The sinks finish their files.
    await printing
    return None if stop.cancelled() else "error: no camera is left"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--camera", nargs=2, action="append", required=True, help="NAME URL")
    parser.add_argument("--model", default="facebook/detr-resnet-50", help="a name or a folder")
    parser.add_argument("--folder", default="out")
    parser.add_argument("--restream", help="an RTSP server's URL; by default, HLS in the folder")
    parser.add_argument("--days", type=float, default=7, help="delete older video")
    with plain_errors():
        pipeline = camera_system(**vars(parser.parse_args()))
        new_tracker()  # The slow import, or the lack of the extra "track", comes before the run.
        raise SystemExit(asyncio.run(serve(pipeline)))
