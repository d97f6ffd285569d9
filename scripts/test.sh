#!/usr/bin/env bash
# Installs what is needed and runs the tests: against MinIO if `minio` is on the PATH, else moto. Arguments go to pytest.
# shellcheck source=scripts/setup.sh
. "$(dirname "$0")/setup.sh" dev
OMP_NUM_THREADS=1 exec pytest --quiet --numprocesses auto --maxprocesses 8 --dist worksteal "$@"
