"""Options that several commands share."""

from typing import Annotated

from typer import Option

StoreOption = Annotated[
    str | None,
    Option("--store", metavar="STORE", help="A folder or an s3:// URL. Default: $TINYGPT_STORE, or ./tinygpt-store."),
]
JsonOption = Annotated[bool, Option("--json", help="Print one JSON value.")]
RecipeOption = Annotated[str | None, Option("--recipe", metavar="R", help="A recipe's name or file. Default: leanexe.")]
SetOption = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Any setting, such as model.width=64. Repeatable.")
]
EngineOption = Annotated[str | None, Option("--engine", metavar="E", help="auto, fused or torch.")]
DeviceOption = Annotated[str | None, Option("--device", metavar="D", help="cpu, cuda, mps or auto.")]
StepsOption = Annotated[str | None, Option("--steps", metavar="N", help="Optimizer updates per run.")]
TrustCodeOption = Annotated[
    bool, Option("--trust-code", help="Run the Python code that is stored with the checkpoint.")
]
