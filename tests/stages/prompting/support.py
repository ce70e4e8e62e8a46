from fractions import Fraction

import av
import numpy as np

from tests.support.clips import H264
from tests.support.media import ffmpeg

# Milliseconds: a fast stretch, a pause, and a slow stretch.
UNEVEN = [20 * n for n in range(30)] + [2000 + 250 * n for n in range(8)]


def write_sliding(path, times, size=(96, 64), rate=25, rotation=0):
    """Write coloured blocks that slide. `times` is a number of frames, or their milliseconds.

    The blocks are made as RGB. Random YUV would mostly be colours that RGB does not have.
    """
    texture = np.random.default_rng(0).integers(40, 216, (60, 60, 3), np.uint8)
    texture = texture.repeat(6, 0).repeat(6, 1)
    with av.open(str(path), "w") as container:
        options = {"x264-params": H264, "crf": "15"}
        stream = container.add_stream("libx264", rate, options, width=size[0], height=size[1])
        stream.set_display_rotation(rotation)
        if isinstance(times, list):
            stream.codec_context.time_base = Fraction(1, 1000)
        for n, time in enumerate(times if isinstance(times, list) else range(times)):
            picture = texture[n : n + size[1], 2 * n : 2 * n + size[0]].copy()
            frame = av.VideoFrame.from_ndarray(picture, format="rgb24")
            frame.pts = time
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def write_videos(folder):
    plain = write_sliding(folder / "h264.mp4", 75, (150, 84), rate=30)
    write_sliding(folder / "rotated.mp4", 75, (150, 84), rate=30, rotation=90)
    write_sliding(folder / "uneven.mp4", UNEVEN)
    write_sliding(folder / "uneven.mkv", UNEVEN)
    write_sliding(folder / "h264.ts", 50)
    for frames in (1, 3):
        write_sliding(folder / f"{frames}-frames.mp4", frames)
    inputs = "-f", "lavfi", "-i", "sine=d=4", "-i", folder / "h264.ts", "-i", plain
    streams = "-map 0 -map 1 -map 2 -c:v copy -disposition:v:0 0 -disposition:v:1 default"
    ffmpeg(*inputs, *streams.split(), folder / "streams.mp4")
    return folder


def decoded(path, stream=None):
    """Return FFmpeg's upright RGB frames, their times, and the rate as torchcodec has it."""
    with av.open(str(path)) as container:
        streams = container.streams
        chosen = streams.best("video") if stream is None else streams.video[stream]
        tick, frames, stamps, end = chosen.time_base, [], [], 0
        for packet in container.demux(chosen):
            if packet.size and not packet.is_discard:
                end = max(end, packet.pts + packet.duration)
            for frame in packet.decode():
                frames.append(np.rot90(frame.to_ndarray(format="rgb24"), frame.rotation // 90))
                stamps.append(frame.pts)
    *times, end = (stamp * tick.numerator / tick.denominator for stamp in (*stamps, end))
    return np.stack(frames), np.array(times) - times[0], len(frames) / (end - times[0])


SPECIAL = ["<|endoftext|>", "<|video_pad|>", "<|image_pad|>", "<|vision_start|>", "<|vision_end|>"]
SPECIAL += ["<|video|>", "<|image|>"]
CHAT = (
    "{% for part in messages[0].content %}"
    "{{ '<|vision_start|><|video_pad|><|vision_end|>' if part.type == 'video' else part.text }}"
    "{% endfor %}"
)


def tiny_qwen_processor(family="Qwen2_5_VL"):
    """A real whole processor, whose tokenizer has a token for each character."""
    import transformers

    letters = [chr(n) for n in range(33, 127)] + ["\u0120"]
    vocabulary = {token: n for n, token in enumerate(SPECIAL + letters)}
    tokenizer = transformers.Qwen2Tokenizer(vocab=vocabulary)
    tokenizer.add_special_tokens({"additional_special_tokens": SPECIAL})
    name = family.replace("Qwen2_5_VL", "Qwen2VL")
    size = {"shortest_edge": 2000, "longest_edge": 9000}
    videos = getattr(transformers, f"{name}VideoProcessor")(size=size)
    images = transformers.Qwen2VLImageProcessor()
    return getattr(transformers, f"{family}Processor")(
        images, tokenizer, videos, chat_template=CHAT
    )


def save_tiny_qwen(folder):
    """Save Qwen2.5-VL's architecture with few and random weights, and its processor."""
    import torch
    import transformers

    torch.manual_seed(0)
    rope = {"rope_type": "default", "mrope_section": [2, 1, 1], "rope_theta": 1e4}
    text = {"vocab_size": 128, "num_hidden_layers": 1, "rope_parameters": rope}
    text |= {
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    vision = {"depth": 1, "num_heads": 2, "out_hidden_size": 16, "fullatt_block_indexes": [0]}
    widths = {"hidden_size": 16, "intermediate_size": 16}
    config = transformers.Qwen2_5_VLConfig(
        text_config=text | widths,
        vision_config=vision | widths,
        video_token_id=1,
        image_token_id=2,
        vision_start_token_id=3,
        vision_end_token_id=4,
    )
    transformers.Qwen2_5_VLForConditionalGeneration(config).save_pretrained(folder)
    tiny_qwen_processor().save_pretrained(folder)
