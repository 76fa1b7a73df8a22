"""Quarter turns, for images that have no up. Like stock's, they draw from NumPy's global generator."""

import numpy as np
from detectron2.data import transforms as T
from numpy.typing import NDArray


class _Transpose(T.Transform):
    def apply_image(self, image: NDArray[np.uint8]) -> NDArray[np.uint8]:
        return image.swapaxes(0, 1)

    def apply_coords(self, coords: NDArray[np.float64]) -> NDArray[np.float64]:
        return coords[:, ::-1]


class RandomQuarterTurns(T.Augmentation):
    def get_transform(self, image: NDArray[np.uint8]) -> T.Transform:
        steps: list[T.Transform] = [T.NoOpTransform()]
        for turn in range(np.random.randint(4)):
            steps += [_Transpose(), T.HFlipTransform(image.shape[turn % 2])]
        return T.TransformList(steps)
