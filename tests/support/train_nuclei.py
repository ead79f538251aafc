"""Train the demo's network on ``synthetic://cells``, against the nuclei that it draws.

pip install jax optax
python -m tests.support.train_nuclei
"""

import itertools

import numpy as np
from scipy import ndimage

import chunkplan as cp
from chunkplan._kernels.cpu import cells
from chunkplan.ops._nuclei import HALO, LAYERS, LEVELS, PATCH, WEIGHT_UNIT, WEIGHTS_FILE

# The demo shows seed 0, which the network never sees.
SEED = 1
SIDE = 256
CROP = 64
EXAMPLES = (180, 90, 36, 12, 12)
STEPS = (10_000, 5000, 3000, 2000, 1000)
BATCH = 16
SIGMAS = (0.3, 0.7, 1, 1, 1.5, 2)
# Drawn brighter than this, a voxel is in the nucleus, even under its nucleolus.
INSIDE = 55


def drawn_nuclei(seed, z, top, left, side):
    """Labels of a square of level 0. Where nuclei overlap the brighter shows, as in the volume."""
    margin = 2 * cells._REACH + cells._BRICK_Y
    labels = np.zeros((side + 4 * margin,) * 2, np.int32)
    brightest = np.full(labels.shape, INSIDE, np.uint8)
    for label, (corner, bits) in enumerate(_bricks(seed, z, top, left, side), 1):
        y, x = (each - cells._REACH for each in corner[1:])
        alone = np.zeros((margin, margin), np.uint8)
        cells._draw_nucleus(alone.ravel(), z, (y, x, margin, margin), 1, corner, np.uint32(bits))
        at = np.s_[y - top + 2 * margin :, x - left + 2 * margin :]
        is_brighter = alone > brightest[at][:margin, :margin]
        labels[at][:margin, :margin][is_brighter] = label
        brightest[at][:margin, :margin][is_brighter] = alone[is_brighter]
    return labels[2 * margin : -2 * margin, 2 * margin : -2 * margin]


def _bricks(seed, z, top, left, side):
    """The corner and the random bits of each brick that has a nucleus, as `cells.run` lays them."""

    def covering(start, size):
        return range((start - cells._REACH) // size, (start + side + cells._REACH) // size + 1)

    for row in covering(top, cells._BRICK_Y):
        shift = cells._hash(seed, row, 0) % cells._BRICK_X
        for place in covering(left + shift, cells._BRICK_X):
            column = cells._hash(seed + 1, row, place)
            lift = column % cells._BRICK_Z
            layer = (z + lift) // cells._BRICK_Z
            corner = (
                layer * cells._BRICK_Z - lift,
                row * cells._BRICK_Y,
                place * cells._BRICK_X - shift,
            )
            bits = cells._mix(column + layer)
            if cells._unit(np.uint32(bits), 0) < cells._density(*corner):
                yield corner, bits


def interiors(labels):
    """A mask in which nuclei that touch have a gap between them."""
    highest = ndimage.maximum_filter(labels, 3)
    lowest = ndimage.minimum_filter(np.where(labels > 0, labels, labels.max()), 3)
    return (labels > 0) & (highest == lowest)


def examples(level, random):
    """Smoothed blocks with their halo, and the mask of each."""
    source = cp.open(f"synthetic://cells?seed={SEED}")
    pipelines = [cp.Pipeline(source, [cp.ops.Gaussian(sigma)]) for sigma in SIGMAS]
    step = 2**level
    for pipeline in itertools.islice(itertools.cycle(pipelines), EXAMPLES[level]):
        depth, *plane = pipeline.info(level).shape
        z = int(random.integers(depth))
        y, x = (int(random.integers(HALO, side - SIDE - HALO)) for side in plane)
        around = np.s_[z, y - HALO : y + SIDE + HALO, x - HALO : x + SIDE + HALO]
        labels = drawn_nuclei(SEED, z * step, y * step, x * step, SIDE * step)
        yield np.floor(pipeline.read(level, around)).squeeze(), interiors(labels)[::step, ::step]


def train(level):
    """The kernels in units of `WEIGHT_UNIT`, and the biases, rounded as in training."""
    import jax
    import jax.numpy as jnp
    import optax

    def rounded(values, how=jnp.round):
        return values + jax.lax.stop_gradient(how(values) - values)

    def quantised(kernels, biases):
        return rounded(kernels / WEIGHT_UNIT).clip(-127, 127), rounded(64 * biases)

    def patches(images):
        rows = images.shape[1] // PATCH
        split = images.reshape(-1, rows, PATCH, rows, PATCH).swapaxes(2, 3)
        return split.reshape(-1, rows, rows, PATCH**2)

    def loss(weights, blocks, masks):
        grid = patches(blocks)
        for kernel, bias in zip(*quantised(*weights), strict=True):
            layout = ("NHWC", "HWIO", "NHWC")
            sums = jax.lax.conv_general_dilated(grid, kernel, (1, 1), "VALID", None, None, layout)
            sums = sums * WEIGHT_UNIT + bias
            grid = rounded(sums.clip(0, 255), jnp.floor)
        return optax.sigmoid_binary_cross_entropy((sums - 128) / 16, patches(masks)).mean()

    schedule = optax.warmup_cosine_decay_schedule(0, 6e-3, 200, STEPS[level])
    optimiser = optax.chain(optax.clip_by_global_norm(1), optax.adam(schedule))

    @jax.jit
    def update(weights, state, blocks, masks):
        value, gradient = jax.value_and_grad(loss)(weights, blocks, masks)
        changes, state = optimiser.update(gradient, state)
        return optax.apply_updates(weights, changes), state, value

    random = np.random.default_rng(level)
    blocks, masks = (np.array(each, "f4") for each in zip(*examples(level, random), strict=True))
    biases = np.full((LAYERS, PATCH**2), 0.2, "f4")
    biases[-1] = 1.5
    weights = (random.normal(0, 0.06, (LAYERS, 3, 3, PATCH**2, PATCH**2)).astype("f4"), biases)
    state = optimiser.init(weights)
    for _ in range(STEPS[level]):
        chosen = random.integers(len(blocks), size=BATCH)
        y, x = random.integers(SIDE - CROP + 1, size=2)
        given = blocks[chosen, y : y + CROP + 2 * HALO, x : x + CROP + 2 * HALO]
        wanted = masks[chosen, y : y + CROP, x : x + CROP]
        flip = np.s_[:, :: random.choice((1, -1)), :: random.choice((1, -1))]
        weights, state, value = update(weights, state, given[flip], wanted[flip])
    print(f"level {level}: the last batch's loss is {value:.4f}", flush=True)
    return quantised(*weights)


if __name__ == "__main__":
    kernels, biases = zip(*map(train, range(LEVELS)), strict=True)
    np.savez_compressed(
        WEIGHTS_FILE, kernels=np.array(kernels, np.int8), biases=np.array(biases, np.int16)
    )
