"""preload_process.py STAND_IN_FOLDER COMPILER: whole processes under the preload, run from the build tree's root."""

import itertools
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

STAND_IN, COMPILER = sys.argv.pop(1), sys.argv.pop(1)
LIB = Path("lib").resolve()
PRELOAD, NEIGHBOUR = str(LIB / "libgpuarena_preload.so"), str(LIB / "libpreload_neighbour.so")
QUOTA = str(LIB / "libpreload_quota.so")
PARENT = [sys.executable, "-c", "import os; print(os.getppid())"]


def run(*command, before=None, **variables):
    environment = {key: value for key, value in os.environ.items() if key not in ("GPUARENA_OPTIONS", "LD_PRELOAD")}
    return subprocess.run(command, env=environment | variables, capture_output=True, timeout=30, preexec_fn=before)


def client(*arguments, options="summary", **variables):
    variables = {"LD_PRELOAD": PRELOAD, "LD_LIBRARY_PATH": STAND_IN, "GPUARENA_OPTIONS": options} | variables
    done = run("preload_client", *arguments, **variables)
    assert done.returncode == 0, done
    return done.stdout.decode(), done.stderr.decode()


class WithFolder(unittest.TestCase):
    def setUp(self):
        self.folder = Path(tempfile.mkdtemp())
        self.addCleanup(shutil.rmtree, self.folder)


class WithoutCuda(WithFolder):
    def test_a_shell_python_and_a_compiler_run_unchanged(self):
        source = self.folder / "a.c"
        source.write_text("int twice(int x) { return 2 * x; }\n")
        python = "import ctypes, decimal; print(ctypes.CDLL(None).abs(-3), 'libcuda' in open('/proc/self/maps').read())"
        for command in (
            ["bash", "-c", "echo one two | tr a-z A-Z; (exit 3)"],
            [sys.executable, "-c", python],
            [COMPILER, "-O2", "-S", "-o", "-", source],
        ):
            plain = run(*command)
            for options in ("", "summary", "nonsense"):
                ours = run(*command, LD_PRELOAD=PRELOAD, LD_LIBRARY_PATH=STAND_IN, GPUARENA_OPTIONS=options)
                self.assertTrue(plain.stdout)
                self.assertEqual((ours.returncode, ours.stdout, ours.stderr), (plain.returncode, plain.stdout, b""))

    def test_rtld_next_is_right_for_a_library_before_or_after_ours(self):
        for order in (f"{PRELOAD}:{NEIGHBOUR}", f"{NEIGHBOUR}:{PRELOAD}"):
            self.assertEqual(int(run(*PARENT, LD_PRELOAD=order).stdout), -os.getpid())

    def test_a_probe_for_the_driver_does_not_find_our_hooks(self):
        self.assertEqual(client("no-driver"), ("", ""))

    def test_only_hooks_are_exported_and_none_has_a_version(self):
        names = [line.split()[-1] for line in run("nm", "-D", "--defined-only", PRELOAD).stdout.decode().splitlines()]
        self.assertIn("cuMemAlloc_v2", names)
        self.assertEqual([name for name in names if not name.startswith("cu") or "@" in name], ["dlsym"])


class Hooks(WithFolder):
    def test_every_route_to_the_driver_is_pooled(self):
        for route in ("handle", "default", "old", "runtime", "per-thread"):
            errors = client(route)[1]
            self.assertIn("pooled 3 allocations and 3 frees; passed on 0 allocations and 0 frees", errors, route)
            self.assertIn("device peak 3.0 MiB live, 4.0 MiB held", errors, route)

    def test_the_summary_shows_a_program_that_bypasses_us(self):
        self.assertIn("pooled 0 allocations", client("bypass")[1])

    def test_nothing_is_printed_unasked(self):
        self.assertEqual(client("runtime", options=""), ("", ""))

    def test_the_program_chooses_the_backend_and_the_device(self):
        self.assertIn("pooled 3 allocations", client("runtime", options="backend=host,device=9,summary")[1])

    def test_a_size_range_is_passed_through(self):
        for sizes, pooled in (("3M..3M", 0), ("1M..", 0), ("..2M", 3), ("4M..", 3)):
            errors = client("runtime", options=f"summary,pass_through={sizes}")[1]
            self.assertIn(f"pooled {pooled} allocations and {pooled} frees; passed on {3 - pooled} alloc", errors)

    def test_bad_options_give_one_line_and_the_program_runs_unpooled(self):
        for options, cause in (("summary,limt=1G", '"limit"'), ("limit=lots", "not a size"), ("limit=\udcff", "UTF-8")):
            exports, errors = client("runtime", NEIGHBOUR, options=options)
            self.assertEqual(exports, "driver driver driver ")
            self.assertRegex(errors, f"^gpuarena: the program runs unpooled: GPUARENA_OPTIONS: .*{cause}.*\n$")

    def test_a_pool_that_cannot_be_made_gives_one_line_and_the_program_runs_unpooled(self):
        exports, errors = client("runtime", NEIGHBOUR, options="reserve=1P")
        self.assertEqual(exports, "driver driver driver ")
        self.assertRegex(errors, "^gpuarena: device 0 runs unpooled: .*\n$")

    def test_loading_mpi_or_ucx_chooses_whole_blocks_unless_told_not_to(self):
        for name, options, exports in (
            ("libmpi.so.40", "", "ours driver driver "),
            ("libucp-1a2b.so.0", "", "ours driver driver "),
            ("libmpi.so.40", "whole_blocks=false", "ours ours ours "),
            ("libmpir.so", "", "ours ours ours "),
            ("libmpir.so", "whole_blocks", "driver driver driver "),
        ):
            library = shutil.copy(NEIGHBOUR, self.folder / name)
            self.assertEqual(client("runtime", library, options=options)[0], exports, (name, options))


class BesideAQuota(unittest.TestCase):
    def fills(self, options):
        """Gives what each way of reaching the driver could allocate, and whether our hooks come first."""
        orders = (f"{PRELOAD}:{QUOTA}", f"{QUOTA}:{PRELOAD}")
        for case in itertools.product(orders, ("handle", "address", "next"), ("handle", "default", "runtime")):
            order, style, route = case
            output, errors = client(route, "--fill", options=f"summary,{options}", LD_PRELOAD=order, QUOTA_STYLE=style)
            yield [int(word) for word in output.split()], errors, order.startswith(PRELOAD), case

    def test_whole_blocks_count_against_the_quota(self):
        for figures, errors, is_first, case in self.fills("whole_blocks"):
            self.assertEqual(figures[:2], [64, 5], case)
            if is_first:
                self.assertIn("pooled 5 allocations and 5 frees", errors, case)
                self.assertEqual(figures[2], 5, case)

    def test_what_is_passed_on_counts_against_the_quota_once(self):
        for figures, _, _, case in self.fills("pass_through=1.."):
            self.assertEqual(figures, [64, 5, 5], case)

    def test_a_pool_serves_the_program_and_managed_memory_counts_against_the_quota(self):
        for (total, plain, managed), errors, is_first, case in self.fills(""):
            self.assertEqual(total, 64, case)
            self.assertEqual((plain, managed), (5, 5), case)
            if is_first:
                self.assertNotIn("pooled 0 allocations", errors, case)


class Run(WithFolder):
    def test_arguments_stay_as_they_are(self):
        arguments = [b"--summary", b"", b"a b", b"--", b"$HOME", b"\xff"]
        for separator in ([], ["--"]):
            done = run("gpuarena", "run", *separator, "printf", "[%s]", *arguments)
            self.assertEqual(done.stdout, b"".join(b"[" + argument + b"]" for argument in arguments))

    def test_the_status_is_the_programs_own(self):
        self.assertEqual(run("gpuarena", "run", "--", "sh", "-c", "exit 42").returncode, 42)
        self.assertEqual(run("gpuarena", "run", "--", "sh", "-c", "kill -TERM $$").returncode, -signal.SIGTERM)
        self.assertEqual(run("gpuarena", "run", "--", self.folder / "absent").returncode, 127)
        self.assertEqual(run("gpuarena", "run", "--", self.folder).returncode, 126)

    def test_ignored_and_blocked_signals_are_inherited(self):
        def change():
            signal.signal(signal.SIGPIPE, signal.SIG_IGN)
            signal.signal(signal.SIGHUP, signal.SIG_IGN)
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])

        show = ["grep", "^Sig[IB]", "/proc/self/status"]
        for before in (None, change):
            self.assertEqual(run("gpuarena", "run", *show, before=before).stdout, run(*show, before=before).stdout)

    def test_an_existing_preload_and_options_are_kept(self):
        self.assertEqual(int(run("gpuarena", "run", *PARENT, LD_PRELOAD=NEIGHBOUR).stdout), -os.getpid())
        done = run("gpuarena", "run", "--limit=1G", "printenv", "GPUARENA_OPTIONS", GPUARENA_OPTIONS="max_idle=0")
        self.assertEqual(done.stdout, b"max_idle=0,limit=1G\n")

    def test_only_the_program_itself_reports_that_it_used_no_cuda(self):
        errors = run("gpuarena", "run", "--summary", "bash", "-c", "/bin/true; exit").stderr.decode()
        self.assertRegex(errors, r"^gpuarena: process \d+ \(no CUDA driver loaded\): pooled 0 .*\n$")

    def test_a_moved_installation_works_even_with_a_space_in_its_path(self):
        prefix = self.folder / "my tools"
        for folder in ("bin", "lib"):
            (prefix / folder).mkdir(parents=True)
        command = shutil.copy("bin/gpuarena", prefix / "bin")
        self.assertIn(b"libgpuarena_preload.so is not in", run(command, "run", "true").stderr)
        for library in (PRELOAD, LIB / "libgpuarena.so.0"):
            shutil.copy(library, prefix / "lib")
        done = run(command, "run", "--summary", "preload_client", "runtime", LD_LIBRARY_PATH=STAND_IN)
        self.assertIn(b"pooled 3 allocations", done.stderr)


if __name__ == "__main__":
    unittest.main()
