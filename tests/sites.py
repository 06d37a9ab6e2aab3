"""Stand-ins for other people's site-packages."""

from pipeline.environment import TWINS


def make_site(folder, *packages, installer="pip"):
    """Put empty packages of version 1.0 in a folder. "system:cv2" is that module with no package, as apt leaves it."""
    folder.mkdir(exist_ok=True)
    for package in packages:
        if package.startswith("system:"):
            (folder / f"{package.removeprefix('system:')}.py").touch()
            continue
        info = folder / f"{package.replace('-', '_')}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
        (info / "INSTALLER").write_text(f"{installer}\n")
        for module, twins in TWINS.items():
            if package in twins:
                (folder / f"{module}.py").touch()
    return folder
