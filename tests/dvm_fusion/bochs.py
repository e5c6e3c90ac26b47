"""`bochs.py PROGRAM avx2|avx512` runs a static program, with this one's input and output, on such a PC.

qemu has no AVX-512. Bochs has, but emulates a whole PC, so this boots the Linux of /boot.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

# Linux finds Bochs's compacted XSAVE areas inconsistent, and would switch AVX off.
BOOT = "default linux initrd=initrd quiet clearcpuid=xsaves,xsavec,pku mitigations=off cryptomgr.notests\n"
MODELS = {"avx2": "corei7_haswell_4770", "avx512": "corei7_skylake_x"}
MACHINE = """
megs: 1024
cpu: model={}, ips=200000000
ata0-master: type=cdrom, path=boot.iso, status=inserted
boot: cdrom
port_e9_hack: enabled=1
display_library: term
sound: driver=dummy
log: log.txt
panic: action=fatal
"""


def main(program, isa):
    disc = Path("disc")
    disc.mkdir()
    shutil.copy(program, "program")
    Path("input").write_bytes(sys.stdin.buffer.read())
    subprocess.run(["c++", "-O1", "-static", Path(__file__).with_name("init.cpp"), "-o", "init"], check=True)
    subprocess.run(
        "cpio -o --quiet -H newc -F disc/initrd".split(), input=b"init\nprogram\ninput\n", check=True
    )
    shutil.copy(max(Path("/boot").glob("vmlinuz-*")), disc / "linux")
    for loader in ("ISOLINUX/isolinux.bin", "syslinux/modules/bios/ldlinux.c32"):
        shutil.copy(Path("/usr/lib", loader), disc)
    (disc / "isolinux.cfg").write_text(BOOT)
    image = (
        "genisoimage -quiet -b isolinux.bin -no-emul-boot -boot-load-size 4 -boot-info-table -o boot.iso disc"
    )
    subprocess.run(image.split(), check=True)
    Path("machine").write_text(MACHINE.format(MODELS[isa]))
    Path("debugger").write_text("continue\n")
    command, environment = "bochs -q -f machine -rc debugger".split(), os.environ | {"TERM": "dumb"}
    said = subprocess.run(command, input=b"", capture_output=True, env=environment, timeout=1800).stdout
    sys.stdout.buffer.write(said[said.index(b"<output>") + 8 : said.rindex(f"</{isa}>".encode())])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main(*sys.argv[1:])
