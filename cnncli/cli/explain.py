from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cnncli.cli.options import UNREADABLE_INPUTS, AsFormat, Force, Format, Model
from cnncli.cli.printing import picture_output, save_picture, say, say_json
from cnncli.runtime.errors import UnreadableImage, UserError
from cnncli.support.files import unused_names
from cnncli.support.outputs import protect
from cnncli.support.progress import log

if TYPE_CHECKING:
    from cnncli.analysis.explain import Explanation


def explain(
    images: Annotated[list[str], typer.Argument(metavar="IMAGE...", help="Files, folders or globs.")],
    model: Model = None,
    label: Annotated[str | None, typer.Option("--class", metavar="NAME", help="By default the likeliest.")] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="PATH", help="A .png or .jpg file for one image; a folder for several.")
    ] = None,
    force: Force = False,
    form: AsFormat = Format.text,
) -> None:
    """Show where a model looked, and what its layers saw."""
    from cnncli.data.tree import find_images
    from cnncli.runs.model import find_model

    opened, paths = find_model(model), [*map(Path, find_images(images, skip=out))]
    is_one_file = paths == [*map(Path, images)] and len(paths) == 1
    if out and not is_one_file and out.suffix.lower() in (".png", ".jpg", ".jpeg"):
        raise UserError(f"Unless one image file is named, --out must be a folder, and not {out}.")
    pictures = [out] if out and is_one_file else _picture_files(paths, out or opened.folder)
    protect(paths)
    outputs = [picture_output(picture, "explanation", force) for picture in pictures]
    from cnncli.analysis.explain import explain

    failures = 0
    for path, output in zip(paths, outputs, strict=True):
        try:
            found = explain(path, model=opened, label=label)
        except UnreadableImage as error:
            if is_one_file:
                raise
            failures += 1
            say_json({"path": path, "error": str(error)}) if form is Format.json else say(f"Unreadable: {error}")
            continue
        picture = save_picture(found.picture, output)
        if form is Format.json:
            say_json(_as_json(found) | {"picture": picture})
        else:
            answer = f"{found.label} {found.prediction.probabilities[found.label]:.1%}"
            say(
                f"{path}: " + (f"unfamiliar ({answer})" if found.prediction.unfamiliar else answer), f"Wrote {picture}."
            )
    if failures:
        log.warning(f"{failures:,} of {len(paths):,} could not be read.")
        raise typer.Exit(UNREADABLE_INPUTS)


def _picture_files(images: Sequence[Path], folder: Path) -> Iterator[Path]:
    """A file in `folder` for each image. None is another's, or one of the images, even where case is ignored."""
    taken = {str(image.resolve()).casefold() for image in images}
    for image in images:
        names = unused_names(folder / f"explain-{image.stem}.png", keep_suffix=True)
        picture = next(name for name in names if str(name.resolve()).casefold() not in taken)
        taken.add(str(picture.resolve()).casefold())
        yield picture


def _as_json(found: "Explanation") -> dict[str, Any]:
    grad_cam = found.grid and {"layer": found.grid.layer, "values": found.grid.values.tolist()}
    fields = {"explained": found.label, "peak": found.peak, "covering": found.covering, "grad_cam": grad_cam}
    return found.prediction.to_json() | fields
