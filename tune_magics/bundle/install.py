"""The Modelfile, and the scripts for sh and PowerShell that check a GGUF and install it into Ollama."""

import re
import shlex
import unicodedata
from collections.abc import Mapping, Sequence

from tune_magics.bundle.quoting import go_string, modelfile_prose, modelfile_value, powershell_string
from tune_magics.errors import TuneError
from tune_magics.records.export import GgufFile
from tune_magics.records.models import ChatFormat


def modelfile_names(files: Sequence[GgufFile]) -> dict[str, GgufFile]:
    return {f"Modelfile.{file.quant}" if index else "Modelfile": file for index, file in enumerate(files)}


def modelfile(
    file: GgufFile,
    chat_format: ChatFormat,
    template: str | None,
    context_length: int,
    terms: str = "",
    directives: Mapping[str, str] | None = None,
) -> str:
    if not file.name.isprintable():
        raise TuneError(
            f"A Modelfile cannot name the file {file.name!r}.",
            "Give the export a name made of letters, digits, hyphens and underscores.",
        )
    stops = [value for token in chat_format.stop_tokens if (value := modelfile_value(token))]
    sections = [
        "\n".join(
            f"FROM ./{name}" for name in (file.name, file.mmproj) if name
        ),  # Ollama reads to the end of the line, so spaces need no quotes.
        "# Greedy answers, as in the notebook. Ollama's own repeat penalty would change them.\n"
        "PARAMETER temperature 0\n"
        "PARAMETER repeat_penalty 1.0\n"
        f"PARAMETER num_ctx {context_length}" + "".join(f"\nPARAMETER stop {stop}" for stop in stops),
    ]
    if chat_format.system:
        system = modelfile_value(chat_format.system)
        sections.append(
            f"SYSTEM {system}"
            if system
            else "# SYSTEM cannot hold the training system prompt unchanged, so the template supplies it."
        )
    sections.append(
        f'# The prompt format of training.\nTEMPLATE """{template}"""'
        if template
        else "# The chat template could not be translated. Add a TEMPLATE here, or answers will be poor."
    )
    if directives:
        lines = "".join(f"\n{name} {value}" for name, value in directives.items())
        sections.append(f"# Ollama's built-in code for this format.{lines}")
    if terms:
        sections.append(f"LICENSE {modelfile_prose(terms)}")
    return "\n\n".join(sections) + "\n"


def modelfile_limits(chat_format: ChatFormat) -> list[str]:
    return [
        f"A Modelfile cannot hold the stop token {go_string(token)}. Pass it to Ollama as the option `stop`."
        for token in chat_format.stop_tokens
        if modelfile_value(token) is None
    ]


def ollama_name(name: str) -> str:
    """The nearest name that Ollama accepts. It is safe in any shell without quotes."""
    unaccented = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    return re.sub(r"[^a-z0-9_.]+", "-", unaccented.lower()).strip("-.")[:80] or "tuned-model"


def sh_script(name: str, modelfiles: Mapping[str, GgufFile], digests: Mapping[str, str]) -> str:
    quants = [file.quant for file in modelfiles.values()]
    cases = "\n".join(
        f"  {file.quant}) modelfile={modelfile} gguf={shlex.quote(file.name)} digest={digests[file.name]} ;;"
        for modelfile, file in modelfiles.items()
    )
    mmproj = modelfiles["Modelfile"].mmproj
    tower = f" {shlex.quote(mmproj)}" if mmproj else ""
    others = "".join(f"\nFor {quant}, run: sh install.sh $name {quant}" for quant in quants[1:])
    return f"""\
#!/bin/sh
# Installs this model into Ollama. Usage: sh install.sh [NAME [QUANT]]
set -eu
CDPATH='' cd -- "$(dirname -- "$0")"
name=${{1:-{name}}}
quant=${{2:-{quants[0]}}}

fail() {{ printf '%s\\n' "$1" >&2; exit 1; }}

case $quant in
{cases}
  *) fail "This folder has no $quant file. Choose from: {", ".join(quants)}." ;;
esac

command -v ollama >/dev/null || fail "Ollama is not installed. Get it from https://ollama.com/download."
for file in "$gguf" "$modelfile"{tower}; do
  [ -f "$file" ] || fail "$file is missing. Put it in the same folder as this script.{others}"
done

if command -v sha256sum >/dev/null; then
  found=$(sha256sum <"$gguf")
else
  found=$(shasum -a 256 <"$gguf")
fi
[ "${{found%% *}}" = "$digest" ] || fail "$gguf is damaged: its checksum differs. Copy it again."

ollama list >/dev/null || fail "Ollama is not running. Open the app or run 'ollama serve', then try again."
ollama create -f "$modelfile" -- "$name"
printf 'Installed. Chat with: ollama run %s\\n' "$name"
"""


def powershell_script(name: str, modelfiles: Mapping[str, GgufFile], digests: Mapping[str, str]) -> str:
    quants = [file.quant for file in modelfiles.values()]
    choices = "\n".join(
        f"    {file.quant} = '{modelfile}', {powershell_string(file.name)}, '{digests[file.name]}'"
        for modelfile, file in modelfiles.items()
    )
    mmproj = modelfiles["Modelfile"].mmproj
    tower = f", {powershell_string(mmproj)}" if mmproj else ""
    return f"""\
# Installs this model into Ollama. Usage: powershell -ExecutionPolicy Bypass -File install.ps1 [NAME [QUANT]]
param([string]$Name = '{name}', [string]$Quant = '{quants[0]}')

function Fail([string]$Message) {{ [Console]::Error.WriteLine($Message); exit 1 }}

$choices = @{{
{choices}
}}
if (-not $choices.ContainsKey($Quant)) {{
    Fail "This folder has no $Quant file. Choose from: {", ".join(quants)}."
}}
$modelfile, $gguf, $digest = $choices[$Quant]

if (-not (Get-Command ollama -ErrorAction SilentlyContinue)) {{
    Fail 'Ollama is not installed. Get it from https://ollama.com/download.'
}}
foreach ($file in $gguf, $modelfile{tower}) {{
    if (-not (Test-Path -LiteralPath (Join-Path $PSScriptRoot $file))) {{
        Fail "$file is missing. Put it in the same folder as this script."
    }}
}}

$found = (Get-FileHash -Algorithm SHA256 -LiteralPath (Join-Path $PSScriptRoot $gguf)).Hash
if ($found -ne $digest) {{ Fail "$gguf is damaged: its checksum differs. Copy it again." }}

ollama list | Out-Null
if ($LASTEXITCODE -ne 0) {{
    Fail "Ollama is not running. Open the app or run 'ollama serve', then try again."
}}
ollama create -f (Join-Path $PSScriptRoot $modelfile) '--' $Name
if ($LASTEXITCODE -ne 0) {{ exit $LASTEXITCODE }}
Write-Output "Installed. Chat with: ollama run $Name"
"""
