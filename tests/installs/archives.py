"""What `make dist` built."""

from tests.harness.processes import REPOSITORY

PACKAGES = sorted(path.name for path in REPOSITORY.glob("packages/*"))


def import_name(package):
    return package.replace("-", "_")


def archive(package, suffix):
    found = list(REPOSITORY.glob(f"dist/{import_name(package)}-*{suffix}"))
    assert len(found) == 1, f"dist/ has {len(found)} {suffix} files of {package}: run `make dist`"
    return found[0]


def version(package):
    return archive(package, ".whl").name.split("-")[1]
