import asyncio
import threading
import time

from PIL import Image

from ap2serve.bundle.preprocessing import Preprocessing
from ap2serve.serving import decoding
from ap2serve.serving.watchdog import Watchdog
from tests.serve.helpers import encoded


def test_large_pictures_decode_one_at_a_time_and_let_small_ones_pass(monkeypatch):
    preprocessing = Preprocessing(input_shape=(1, 2, 2), mean=(0,), std=(1,))
    large, small = (encoded(Image.new("L", (side, side), side), "BMP") for side in (200, 20))
    small_done, active, most_active, decode = threading.Event(), [], [], decoding.decode

    def watched(image, *arguments):
        if image.width == 200:
            active.append(image)
            assert small_done.wait(60)
            time.sleep(0.01)
            most_active.append(len(active))
            active.pop()
        return decode(image, *arguments)

    async def scenario():
        decoder = decoding.Decoder(4, 1, Watchdog(60))
        slow = [
            asyncio.create_task(decoder.photo([decoding.Upload("", large)], 0, preprocessing))
            for _ in range(6)
        ]
        assert (await decoder.photo([decoding.Upload("", small)], 0, preprocessing)).pixels.min() == 20
        small_done.set()
        assert all((pixels == 200).all() for pixels, _ in await asyncio.gather(*slow))
        decoder.close()

    monkeypatch.setattr(decoding, "_ORDINARY_PIXELS", 1000)
    monkeypatch.setattr(decoding, "decode", watched)
    asyncio.run(scenario())
    assert most_active == [1] * 6
