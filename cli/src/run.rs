//! `gpuarena run`: becomes the program, with the preload library in its environment. No process stays in between,
//! so signals, the terminal and the exit status are the program's own.

use std::env;
use std::ffi::{OsStr, OsString};
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{self, Command, ExitCode};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Context, Result, ensure};
use gpuarena::internal::base::{OPTIONS_VARIABLE, Options, log};

use crate::files::{Use, refuse_overwriting};
use crate::flags::OptionFlags;

const LIBRARY: &str = "libgpuarena_preload.so";

/// Tells the library which process prints a summary even if it never loads the driver.
const RUN_PID: &str = "GPUARENA_RUN_PID";

/// As a shell reports them.
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;

#[derive(clap::Args)]
pub struct Arguments {
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
    /// Instead of preloading, make gpuarena the allocator of PyTorch, CuPy and Numba, as `gpuarena.install()` does
    #[arg(long)]
    python_frameworks: bool,
    #[command(flatten)]
    options: OptionFlags,
}

static PIPE_WAS_IGNORED: AtomicBool = AtomicBool::new(false);

/// Rust changes `SIGPIPE` before `main`, so only a constructor can see what we were started with.
#[used]
#[unsafe(link_section = ".init_array")]
static NOTE_PIPE: extern "C" fn() = {
    extern "C" fn note_pipe() {
        // SAFETY: zeros are a valid `sigaction`, and a null new action only reads the present one.
        let handler = unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(libc::SIGPIPE, std::ptr::null(), &mut action);
            action.sa_sigaction
        };
        PIPE_WAS_IGNORED.store(handler == libc::SIG_IGN, Relaxed);
    }
    note_pipe
};

/// Returns only if the program could not be started.
pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let program = &arguments.command[0];
    // With bad options the preload says so and runs the program unpooled, so nothing is written.
    if let Ok(options) = Options::resolve(arguments.options.text()) {
        let mut inputs = vec![Use::standard_input()];
        // A name without a slash is looked up in PATH, and is not the file of that name here.
        inputs.extend(program.as_bytes().contains(&b'/').then(|| Use::path("the program", program.as_ref())));
        refuse_overwriting(&inputs, None, &options)?;
    }
    let mut command = Command::new(program);
    command.args(&arguments.command[1..]).env(RUN_PID, process::id().to_string());
    if arguments.python_frameworks {
        start_in_python(&mut command)?;
    } else {
        preload(&mut command, &find_library()?)?;
    }
    if !arguments.options.text().is_empty() {
        append(&mut command, OPTIONS_VARIABLE, ",", arguments.options.text().as_ref());
    }
    if PIPE_WAS_IGNORED.load(Relaxed) {
        // SAFETY: the closure only sets a signal's disposition.
        unsafe {
            command.pre_exec(|| {
                libc::signal(libc::SIGPIPE, libc::SIG_IGN);
                Ok(())
            })
        };
    }
    let error = command.exec();
    log::warn(&format!("cannot run {program:?}: {error}"));
    Ok(ExitCode::from(if error.kind() == ErrorKind::NotFound { NOT_FOUND } else { CANNOT_RUN }))
}

fn prefix() -> Result<PathBuf> {
    let program = env::current_exe().context("cannot tell where this command is installed")?;
    Ok(program.ancestors().nth(2).unwrap_or(Path::new("/")).into())
}

/// Puts the package's `sitecustomize` module first on Python's path, so that every interpreter runs it as it starts.
fn start_in_python(command: &mut Command) -> Result<()> {
    let prefix = prefix()?;
    // The wheel's package is the prefix, and a build tree holds the package.
    let folders = ["startup", "python/gpuarena/startup"].map(|folder| prefix.join(folder));
    let folder = folders.into_iter().find(|folder| folder.is_dir());
    let folder = folder.context(
        "--python-frameworks needs the command of the Python package: run `pip install .` in gpuarena's source",
    )?;
    let others = env::var_os("PYTHONPATH").filter(|others| !others.is_empty());
    let path = env::join_paths([folder].into_iter().chain(others.iter().flat_map(env::split_paths)));
    command.env("PYTHONPATH", path.context("install gpuarena in a folder with no colon in its name")?);
    Ok(())
}

fn find_library() -> Result<PathBuf> {
    let prefix = prefix()?;
    let folders = ["lib", "lib64", &format!("lib/{}-linux-gnu", env::consts::ARCH)];
    let found = folders.iter().map(|folder| prefix.join(folder).join(LIBRARY)).find(|path| path.is_file());
    found.with_context(|| {
        format!("{LIBRARY} is not in {}; install both with `make install`", prefix.join("lib").display())
    })
}

/// Ours goes last: a sanitizer must be first, and an interposer before ours still sees every call.
fn preload(command: &mut Command, library: &Path) -> Result<()> {
    let path = library.as_os_str();
    ensure!(
        !path.as_bytes().iter().any(|byte| b":;".contains(byte)),
        "the loader cannot preload {path:?}; install gpuarena in a folder with no colon or semicolon in its name"
    );
    match library.parent() {
        // A space separates the entries of LD_PRELOAD, but not those of the search path.
        Some(folder) if path.as_bytes().contains(&b' ') => {
            append(command, "LD_LIBRARY_PATH", ":", folder.as_os_str());
            append(command, "LD_PRELOAD", ":", LIBRARY.as_ref());
        }
        _ => append(command, "LD_PRELOAD", ":", path),
    }
    Ok(())
}

fn append(command: &mut Command, variable: &str, separator: &str, item: &OsStr) {
    let mut value = env::var_os(variable).unwrap_or_default();
    if !value.is_empty() {
        value.push(separator);
    }
    value.push(item);
    command.env(variable, value);
}
