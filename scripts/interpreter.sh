#!/bin/bash
# Makes out/tools/interpreter, a virtual environment in which the code interpreter's server runs
# from templates/, for its tests that need no guest.
. "$(dirname "$0")/lib.sh"
lock interpreter

recipe=$PWD/templates/code-interpreter-v1
prefix=$out/tools/interpreter
key=$({ echo "$recipe"; cat scripts/interpreter.sh "$recipe/requirements.txt"; } | digest)
if is_current interpreter "$key" "$prefix/bin/python"; then exit; fi

say "Installing the code interpreter's packages in out/tools/interpreter"
rm -rf "$prefix"
python=$(python_with_pip)
"$python" -m venv --without-pip "$prefix"
packages=$("$prefix/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
echo "$recipe" >"$packages/bulkhead_interpreter.pth"
# Compiling only what the server loads takes a tenth of the time.
{
	"$python" -m pip --python "$prefix/bin/python" install --only-binary :all: --no-compile -r "$recipe/requirements.txt" &&
		MPLCONFIGDIR=$prefix/matplotlib "$prefix/bin/python" -c '
import bash_kernel.kernel, ipykernel.kernelapp, matplotlib_inline.backend_inline, pandas.plotting._matplotlib'
} </dev/null >"$work/interpreter.log" 2>&1 || die "$(tail -n 20 "$work/interpreter.log")"
mark_current interpreter "$key"
