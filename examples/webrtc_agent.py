"""A real-time agent on aiortc's tracks. It needs the package aiortc.

A slow model is given the newest frame and the latest second of sound. The video goes back out at
its own rate, with the latest answer drawn on it. Here the tracks are played from a file and
recorded to one. In an app, a peer connection's "track" events give them, and `addTrack` takes ours.
"""

import argparse
import asyncio
import contextlib
import time

import av
import numpy as np
from aiortc import MediaStreamTrack
from aiortc.contrib.media import MediaPlayer, MediaRecorder
from aiortc.mediastreams import MediaStreamError

from stages import CallbackSink, Format, Frame, Resize
from streamkit import Inlet, Merge

RATE = 16_000


class Agent(MediaStreamTrack):
    """A video track. Use it inside `async with agent.running()`.

    Args:
        model: A blocking function from a `TensorBatch` of one frame and an array of sound to a
            number from 0 to 1.
    """

    kind = "video"

    def __init__(self, video, audio, model):
        super().__init__()
        self._video, self._audio, self._model = video, audio, model
        self._sound, self._answer = np.zeros(RATE, np.float32), 0.0

    @contextlib.asynccontextmanager
    async def running(self):
        """The model has a pipeline of its own, so the video never waits for it."""
        prepare = Resize(224, 224) | Format()
        thinking = Merge(Inlet(), latest=True) | prepare | CallbackSink(self._ask)
        async with thinking.open() as self._thinking:
            listening = asyncio.create_task(self._listen())
            try:
                yield self
            finally:
                listening.cancel()

    async def recv(self):
        try:
            frame = Frame.from_av(await self._video.recv(), source="peer")
        except MediaStreamError:
            self.stop()
            raise
        await self._thinking.send(frame)  # This raises the model's error, if it has failed.
        picture = frame.to_av()
        # The answer is a white bar along the top. It is drawn on the luma, with no trip to RGB.
        luma = picture.planes[0]
        rows = np.frombuffer(luma, np.uint8).reshape(luma.height, luma.line_size)
        rows[: luma.height // 16, : round(self._answer * luma.width)] = 235
        return picture

    def _ask(self, batch):
        self._answer = float(np.clip(self._model(batch, self._sound), 0, 1))

    async def _listen(self):
        resampler = av.AudioResampler("flt", "mono", RATE)
        with contextlib.suppress(MediaStreamError):
            while self._audio is not None:
                for piece in resampler.resample(await self._audio.recv()):
                    self._sound = np.append(self._sound, piece.to_ndarray())[-RATE:]


def slow_model(batch, sound):
    """It stands in for yours: it takes half a second, and answers with the loudness."""
    time.sleep(0.5)
    return 3 * np.sqrt(np.mean(sound**2))


async def main(source, target):
    player, recorder = MediaPlayer(source), MediaRecorder(target)
    async with Agent(player.video, player.audio, slow_model).running() as agent:
        agent.on("ended", (ended := asyncio.Event()).set)
        recorder.addTrack(agent)
        await recorder.start()
        await ended.wait()
        await recorder.stop()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="a video")
    parser.add_argument("target", help="the video to write")
    asyncio.run(main(**vars(parser.parse_args())))
