from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["vtgfast", "vtgfast.*"]), "vtgfast.kernels"],
    package_dir={"vtgfast.kernels": "kernels"},
    package_data={"": ["py.typed", "*.toml", "*.pyi"]},
)
