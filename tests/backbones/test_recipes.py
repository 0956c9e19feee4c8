import jax
import numpy as np
import pytest

from kshot_jax.backbones.recipes import Recipe, augment_images


@pytest.mark.parametrize(("flip", "shift"), [(False, 0), (False, 2), (True, 1)])
def test_augment_images_draws_exactly_the_reflected_crops(flip, shift):
    image = np.arange(90, dtype=np.uint8).reshape(5, 6, 3)
    padded = np.pad(image, ((shift, shift), (shift, shift), (0, 0)), mode="reflect")
    crops = [padded[top : top + 5, left : left + 6] for top, left in np.ndindex(2 * shift + 1, 2 * shift + 1)]
    if flip:
        crops += [crop[:, ::-1] for crop in crops]
    augment = jax.jit(augment_images, static_argnames="recipe")
    augmented = np.asarray(augment(jax.random.key(0), np.tile(image, (400, 1, 1, 1)), Recipe(flip=flip, shift=shift)))
    assert {crop.tobytes() for crop in augmented} == {crop.tobytes() for crop in crops}
