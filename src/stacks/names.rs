//! How frames read, and which of them say nothing about the program.

use std::path::Path;

use cpp_demangle::{DemangleOptions, ParseOptions, Symbol};

/// Longer names and paths are cut, so that a stack stays a small cell of a trace.
const LONGEST_PART: usize = 300;
/// The demangler's own bound stops at 15 nested templates. This one takes under a MiB of stack.
const MOST_RECURSIONS: u32 = 512;

/// How the file names start of gpuarena, of the GPU runtimes and of the C runtime.
const RUNTIME_LIBRARIES: &[&str] = &[
    "libgpuarena.so",
    "libgpuarena_preload.so",
    "libcuda.so",
    "libcudart",
    "libamdhip64",
    "libhsa-runtime",
    "libc.so",
    "libc-2.",
    "libpthread",
    "libdl.so",
    "libdl-2.",
    "ld-linux",
    "ld-2.",
];
const PYTHON_MODULE: &str = "gpuarena/_native.abi3.so";
/// How their functions start, which matters where they are linked statically or inlined from a header.
const RUNTIME_FUNCTIONS: &[&str] = &[
    "gpuarena_",
    "gpuarena::",
    "cudaMalloc",
    "cudaHostAlloc",
    "cudart::",
    "__cudart",
    "libcudart_static_",
    "hipMalloc",
    "hipHostMalloc",
    "__libc_",
    "__rust_try",
];
const RUNTIME_CRATES: &[&str] = &["gpuarena::", "std::", "core::", "alloc::"];
/// Parts of the paths of headers and modules that people use but do not write.
const LIBRARY_PATHS: &[&str] = &[
    "/usr/include/",
    "/include/c++/",
    "/include/cccl/",
    "/include/cub/",
    "/include/cuda/",
    "/include/rmm/",
    "/include/thrust/",
    "/site-packages/",
    "/dist-packages/",
    "\\site-packages\\",
    "/lib/python3",
    "(<frozen ",
    "/.cargo/registry/",
];

pub struct Function {
    pub name: String,
    pub is_hidden: bool,
}

impl Function {
    pub fn named(symbol: &str) -> Self {
        if let Some(name) = addr2line::demangle(symbol, gimli::DW_LANG_Rust) {
            let is_hidden =
                RUNTIME_CRATES.iter().any(|start| name.trim_start_matches('<').starts_with(start));
            return Self { name, is_hidden };
        }
        // The compiler names its copies and parts of a function as in `f.constprop.0` and `f.cold`.
        let symbol = symbol.split(['.', '@']).next().unwrap_or(symbol);
        let parsing = ParseOptions::default().recursion_limit(MOST_RECURSIONS);
        let options = DemangleOptions::new().no_params().no_return_type().recursion_limit(MOST_RECURSIONS);
        // A plain name such as `f` would demangle too, as a type.
        let demangled = symbol
            .starts_with("_Z")
            .then(|| Symbol::new_with_options(symbol, &parsing).ok()?.demangle_with_options(&options).ok());
        let name = without_template_arguments(demangled.flatten().as_deref().unwrap_or(symbol));
        let is_hidden = name == "_start" || RUNTIME_FUNCTIONS.iter().any(|start| name.starts_with(start));
        Self { name, is_hidden }
    }
}

/// Shortens a demangled C++ name. A template's arguments can run to pages, and the file and line say more.
pub fn without_template_arguments(name: &str) -> String {
    let (mut short, mut depth) = (String::new(), 0usize);
    for c in name.chars() {
        let is_operator = || short.trim_end_matches(['<', '>', '-', '=']).ends_with("operator");
        match c {
            '<' if depth > 0 || !is_operator() => depth += 1,
            '>' if depth > 0 => {
                depth -= 1;
                short += if depth == 0 { "<>" } else { "" };
            }
            _ if depth == 0 => short.push(c),
            _ => {}
        }
    }
    short
}

pub fn is_runtime_library(path: &Path) -> bool {
    let file_name = path.file_name().unwrap_or_default().to_string_lossy();
    path.ends_with(PYTHON_MODULE) || RUNTIME_LIBRARIES.iter().any(|start| file_name.starts_with(start))
}

/// Returns `function (file:line)` as one line of text. A `line` of zero is left out.
pub fn frame_text(function: &str, file: &str, line: u32) -> String {
    let clean = |part: &str, skipped| -> String {
        part.chars().skip(skipped).take(LONGEST_PART).map(|c| if c.is_control() { ' ' } else { c }).collect()
    };
    let (function, file) =
        (clean(function, 0), clean(file, file.chars().count().saturating_sub(LONGEST_PART)));
    if line == 0 { format!("{function} ({file})") } else { format!("{function} ({file}:{line})") }
}

/// Returns whether a frame has no line, or lies in a library's source. The innermost other frame is the *site* of an
/// allocation.
pub fn is_library_frame(frame: &str) -> bool {
    let has_line = frame.trim_end_matches(')').trim_end_matches(|c: char| c.is_ascii_digit()).ends_with(':');
    // PyTorch's backward pass has a thread with no Python frames, so its steps stand for the program.
    let is_backward_step = frame.starts_with("torch::autograd::generated::") && frame.contains("::apply (");
    !is_backward_step && (!has_line || LIBRARY_PATHS.iter().any(|part| frame.contains(part)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn symbols_read_as_short_names_and_the_runtimes_are_hidden() {
        for (symbol, name, is_hidden) in [
            ("f", "f", false),
            ("step.constprop.0", "step", false),
            ("_start", "_start", true),
            ("_ZN4core5solveEi.cold", "core::solve", false),
            ("_ZN4core3ptr4read17h0123456789abcdefE", "core::ptr::read", true),
            ("_ZNSt6vectorIiSaIiEE6resizeEm", "std::vector<>::resize", false),
            ("_ZN4GridIfElsEi", "Grid<>::operator<<", false),
            ("_ZN4GridptEv", "Grid::operator->", false),
            ("_ZL10cudaMallocIfE9cudaErrorPPT_m", "cudaMalloc<>", true),
            ("_ZN8gpuarena4pool8allocateEm", "gpuarena::pool::allocate", true),
        ] {
            let function = Function::named(symbol);
            assert_eq!((function.name.as_str(), function.is_hidden), (name, is_hidden));
        }
    }

    #[test]
    fn a_frame_is_one_line_and_tells_the_program_from_its_libraries() {
        assert_eq!(frame_text("a\nb", "c\r.py", 7), "a b (c .py:7)");
        assert!(
            frame_text(&"f".repeat(9999), &format!("{}/end.cu", "d".repeat(9999)), 1).ends_with("/end.cu:1)")
        );
        assert!(!is_library_frame("main (/home/a/main.cu:12)"));
        assert!(is_library_frame("cublasCreate_v2 (libcublas.so.13)"));
        assert!(is_library_frame("forward (/venv/lib/site-packages/torch/nn/linear.py:5)"));
        assert!(!is_library_frame("torch::autograd::generated::AddmmBackward0::apply (libtorch_cpu.so)"));
        assert!(is_runtime_library("/venv/gpuarena/_native.abi3.so".as_ref()));
        assert!(!is_runtime_library("/venv/solver/_native.abi3.so".as_ref()));
    }
}
