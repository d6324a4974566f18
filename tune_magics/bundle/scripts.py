"""The scripts that check a GGUF and install it into Ollama, for sh and for PowerShell."""

import re
import shlex
import unicodedata
from collections.abc import Mapping

from tune_magics.bundle.quoting import powershell_string
from tune_magics.specs.export import GgufFile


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
for file in "$gguf" "$modelfile"; do
  [ -f "$file" ] || fail "$file is missing. Put it in the same folder as this script."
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
foreach ($file in $gguf, $modelfile) {{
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
