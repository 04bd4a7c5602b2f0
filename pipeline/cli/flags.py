"""Flags that several commands share. The workers' own options are declared in `WorkerConfig`."""

from typing import Annotated

import typer

from pipeline.protocol import limits

SAMPLING = "Sampling"
PROMPTS = "Prompts"

Redis = Annotated[str, typer.Option(metavar="URL", help="The Redis server.")]
RedisOrPrivate = Annotated[
    str | None, typer.Option(metavar="URL", help="The Redis server. Default: a private one.")
]
Run = Annotated[str, typer.Option(metavar="NAME", help="The run. Runs on one server do not see each other.")]
ApiKey = Annotated[str | None, typer.Option(help="Safer in the environment than here.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]

Teacher = Annotated[
    list[str] | None,
    typer.Option(metavar="[NAME=]MODEL", help="A model that scores in the stage reference:NAME. Repeatable."),
]
ScoreTopLogprobs = Annotated[
    int, typer.Option(min=0, max=limits.TOP_LOGPROBS, help="How many top tokens each teacher gives.")
]

PromptColumn = Annotated[
    str | None, typer.Option(help="The column that holds the prompt.", rich_help_panel=PROMPTS)
]
Encoding = Annotated[
    str | None,
    typer.Option(help="Default: UTF-8, or UTF-16 with a byte-order mark.", rich_help_panel=PROMPTS),
]
Chat = Annotated[
    bool, typer.Option("--chat", help="Wrap text in the model's chat template.", rich_help_panel=PROMPTS)
]
System = Annotated[
    str | None, typer.Option(help="A system message. Implies --chat.", rich_help_panel=PROMPTS)
]

MaxTokens = Annotated[int, typer.Option(help="The longest sample.", rich_help_panel=SAMPLING)]
Temperature = Annotated[float, typer.Option(help="0 is greedy.", rich_help_panel=SAMPLING)]
TopP = Annotated[float, typer.Option(help="1 is off.", rich_help_panel=SAMPLING)]
TopK = Annotated[int, typer.Option(help="0 is off.", rich_help_panel=SAMPLING)]
Seed = Annotated[
    int | None, typer.Option(help="Default: a new one for each prompt.", rich_help_panel=SAMPLING)
]
Stop = Annotated[
    list[str] | None, typer.Option(help="End a sample at this text. Repeatable.", rich_help_panel=SAMPLING)
]
IgnoreEos = Annotated[
    bool, typer.Option("--ignore-eos", help="Go on past the model's stop tokens.", rich_help_panel=SAMPLING)
]
