"""`distill export`."""

from pathlib import Path

import click

from distill.cli.options import PATH


@click.command()
@click.argument("run", type=PATH)
@click.option("--format", "format_name", type=click.Choice(["onnx", "openvino"]), help="[default: onnx]")
@click.option("--out", type=PATH, help="An .onnx or .xml file, or a directory.  [default: RUN]")
@click.option("--int8", is_flag=True, help="Quantize, and calibrate the threshold again.")
@click.option("--fixed-size", is_flag=True, help="Leave out the resize, for runtimes that need static shapes.")
@click.option("--data", help="The path of the run's data, if it has moved.")
@click.option("--force", is_flag=True, help="Replace an existing export.")
def export(
    run: Path, format_name: str | None, out: Path | None, int8: bool, fixed_size: bool, data: str | None, force: bool
) -> None:
    """Write model.onnx, or OpenVINO's model.xml and model.bin, checked against PyTorch."""
    from distill.runs import Run

    Run(run).require_model()

    from distill.deployment.export import export_run

    print(*export_run(Run(run), int8, data, force, format_name, out, resize=not fixed_size), sep="\n")


COMMANDS = [export]
