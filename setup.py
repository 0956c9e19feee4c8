"""The metadata is in pyproject.toml. This adds what it cannot say: `configs/` installs inside the package."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["kshot_jax*"]), "kshot_jax.configs"],
    package_dir={"kshot_jax.configs": "configs"},
    package_data={
        "kshot_jax": ["assets/*.npz", "assets/*.json", "py.typed", "*.pyi"],
        "kshot_jax.report": ["templates/*.html"],
        "kshot_jax.web": ["static/*"],
    },
    include_package_data=False,
)
