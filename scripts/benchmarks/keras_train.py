"""A conv/pool stack in Keras on TensorFlow: cached, prefetched, and augmented by the batch in tf.data."""

import json
import sys
import time
from itertools import pairwise

import keras
import tensorflow as tf
from keras import layers


def main(train_folder: str, test_folder: str, stack: str, epochs: str, policy: str, goal="1", seed="0") -> None:
    size, filters, kernel, padding, pool, has_norm = json.loads(stack)
    shape, centre = (size, size), (size - 1) / 2
    keras.utils.set_random_seed(int(seed))

    def images(folder: str) -> tf.data.Dataset:
        found = keras.utils.image_dataset_from_directory(folder, image_size=shape, batch_size=None, verbose=False)
        return found.map(lambda image, label: (image / 255, label)).cache()

    def augment(batch: tf.Tensor) -> tf.Tensor:
        """One resampling for all four changes, which is several times faster than a Keras layer for each."""

        def drawn(spread: float) -> tf.Tensor:
            return tf.random.uniform(tf.shape(batch)[:1], -spread, spread)

        angle, shear, scale, mirror = drawn(0.1745), tf.tan(drawn(0.0873)), 1 + drawn(0.1), tf.sign(drawn(1))
        cos, sin = scale * tf.cos(angle), scale * tf.sin(angle)
        a, b, c, d = mirror * cos, mirror * (shear * cos - sin), sin, shear * sin + cos
        rows = tf.stack([a, b, centre * (1 - a - b), c, d, centre * (1 - c - d), 0 * a, 0 * a], 1)
        return tf.raw_ops.ImageProjectiveTransformV3(
            images=batch,
            transforms=rows,
            output_shape=shape,
            fill_value=0.0,
            interpolation="BILINEAR",
            fill_mode="NEAREST",
        )

    train = images(train_folder).shuffle(8000).batch(32).map(lambda x, y: (augment(x), y), tf.data.AUTOTUNE)
    test = images(test_folder).batch(32)
    keras.mixed_precision.set_global_policy(policy)
    blocks = []
    for count in filters:
        blocks += [layers.Conv2D(count, kernel, padding=padding, activation="relu"), layers.MaxPool2D(pool)]
        blocks += [layers.BatchNormalization()] if has_norm else []
    head = [layers.Flatten(), layers.Dense(128, "relu"), layers.Dense(2, "softmax", dtype="float32")]
    model = keras.Sequential([keras.Input((*shape, 3)), *blocks, *head])
    model.compile(keras.optimizers.Adam(1e-3), "sparse_categorical_crossentropy", metrics=["accuracy"])
    ends, accuracies = [time.time()], []

    def record(_: int, logs: dict) -> None:
        ends.append(time.time())
        accuracies.append(logs["val_accuracy"])
        model.stop_training = accuracies[-1] >= float(goal)

    model.fit(
        train.prefetch(tf.data.AUTOTUNE),
        validation_data=test.prefetch(tf.data.AUTOTUNE),
        epochs=int(epochs),
        callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=record)],
        shuffle=False,  # the data set does that
        verbose=0,
    )
    seconds = [end - start for start, end in pairwise(ends)]
    print(json.dumps({"seconds": seconds, "accuracies": accuracies}))


if __name__ == "__main__":
    main(*sys.argv[1:])
