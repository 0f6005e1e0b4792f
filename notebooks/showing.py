"""A row of images with their PSNR, for the notebooks."""

import matplotlib.pyplot as plt


def psnr(image, truth):
    return -10 * (image.clamp(0, 1) - truth).square().mean().log10().item()


def show(truth, images):
    _, axes = plt.subplots(1, len(images) + 1, figsize=(2.2 * (len(images) + 1), 2.6), dpi=80, layout="constrained")
    titled = {"truth": truth, **{f"{name}\n{psnr(image, truth):.2f} dB": image for name, image in images.items()}}
    for axis, (title, image) in zip(axes, titled.items(), strict=True):
        axis.imshow(image[0].permute(1, 2, 0).clamp(0, 1))
        axis.set_title(title, fontsize=10)
        axis.axis("off")
    plt.show()
