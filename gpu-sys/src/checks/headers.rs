//! Compares every constant, layout and signature that we declare with a vendor's real headers, by writing them
//! as C++ assertions and compiling those.

use std::io::Write;
use std::mem::offset_of;
use std::process::{Command, Stdio};

use super::hooks::{self, Hook};
use super::{Shape, Signature};
use crate::{
    AccessDescriptor, Common, Copy2D, Copy3D, Cuda, Hip, MemPoolProperties, MemoryLocation, PageProperties,
    Stream, UserObjects, VirtualMemory,
};

const SHAPES_IN_CPP: &str = "
#include <cstddef>
#include <string_view>
#include <type_traits>
#define TEXT(x) #x
#define EXPANDED(x) TEXT(x)
template <class T, class = void> constexpr size_t shape = sizeof(T);
template <class T> constexpr size_t shape<T *, std::void_t<std::enable_if_t<std::is_object_v<T>>, char[sizeof(T)]>>
    = 1000 + sizeof(T);
template <size_t... Ours, class Result, class... Arguments> constexpr bool matches(Result (*)(Arguments...)) {
  return ((Ours == shape<Arguments> || (Ours == 0 && sizeof(Arguments) == 8)) && ...);
}
template <class Result, class... Arguments> constexpr size_t result(Result (*)(Arguments...)) { return shape<Result>; }
";

/// Makes the claims that our struct has the size of theirs, and that each `our_field = "their field"` has its offset.
macro_rules! layout {
    ($ours:ty, $theirs:expr, $($($field:ident).+ = $their_field:expr),*) => {
        [format!("sizeof({}) == {}", $theirs, size_of::<$ours>()),
         $(format!("offsetof({}, {}) == {}", $theirs, $their_field, offset_of!($ours, $($field).+))),*]
    };
}

/// Makes the claim that a C++ expression is a function with this result and these arguments.
fn has_shapes(function: &str, shapes: &[usize]) -> String {
    let arguments: Vec<_> = shapes[1..].iter().map(usize::to_string).collect();
    format!("matches<{}>({function}) && result({function}) == {}", arguments.join(", "), shapes[0])
}

struct Headers {
    /// What the names of this vendor's functions and constants start with.
    prefixes: &'static [&'static str],
    preamble: &'static str,
    /// Parts of the names that these headers are too old for.
    lacks: &'static [&'static str],
    claims: Vec<String>,
}

impl Headers {
    fn new(
        prefixes: &'static [&'static str],
        preamble: &'static str,
        lacks: &'static [&'static str],
        own: Vec<Signature>,
    ) -> Self {
        let mut headers = Self { prefixes, preamble, lacks, claims: Vec::new() };
        let shared = [Common::signatures(), UserObjects::signatures(), VirtualMemory::signatures(), own];
        let signatures = shared.iter().flatten();
        for (&name, shapes) in signatures.flat_map(|row| row.names.iter().map(|name| (name, row.shapes))) {
            if !headers.has(name) {
                continue;
            }
            // Some have C++ overloads besides the C function, so the name alone would be ambiguous.
            let function = match name {
                "hipMalloc" => "(hipError_t (*)(void **, size_t))hipMalloc",
                "hipHostMalloc" => "(hipError_t (*)(void **, size_t, unsigned))hipHostMalloc",
                name => name,
            };
            headers.claims.push(has_shapes(function, shapes));
        }
        for (name, value) in crate::constants::header_values() {
            headers.claims.extend(headers.has(name).then(|| format!("{name} == {value}")));
        }
        headers
    }

    fn cuda() -> Self {
        // With this macro the header declares each exported function under its own name.
        let preamble = "#define __CUDA_API_VERSION_INTERNAL\n#include <cuda.h>\n#include <cudaTypedefs.h>";
        let own = Cuda::signatures()
            .into_iter()
            .chain(crate::Sharing::signatures())
            .chain(crate::cuda::function_signatures())
            .collect();
        Self::new(&["cu", "CU"], preamble, &[], own)
            .with_hooks()
            .with_hooks_layouts()
            .with_layouts("CU", "requestedHandleTypes")
            .with_stream("CU_STREAM_LEGACY", "(CUstream)0x", Stream::LEGACY)
            .with_stream("CU_STREAM_PER_THREAD", "(CUstream)0x", Stream::PER_THREAD)
    }

    fn hip(lacks: &'static [&'static str]) -> Self {
        let preamble = "#define __HIP_PLATFORM_AMD__\n#include <hip/hip_runtime_api.h>";
        Self::new(&["hip"], preamble, lacks, Hip::signatures()).with_stream(
            "hipStreamPerThread",
            "(hipStream_t)",
            Stream::PER_THREAD,
        )
    }

    fn has(&self, name: &str) -> bool {
        self.prefixes.iter().any(|prefix| name.starts_with(prefix))
            && !self.lacks.iter().any(|part| name.contains(part))
    }

    /// Each hook must match both the exported function and the type that `cuGetProcAddress` returns for its version.
    fn with_hooks(mut self) -> Self {
        for Hook { signature: Signature { names, shapes }, since } in hooks::all() {
            let (name, base) = (names[0], names[0].split('_').next().unwrap());
            let suffix = ["_ptsz", "_ptds"].into_iter().find(|suffix| name.ends_with(suffix)).unwrap_or("");
            let claim = [name, &format!("PFN_{base}_v{since}{suffix}()")]
                .map(|function| has_shapes(function, shapes));
            // A hook that is newer than these headers is skipped.
            self.claims
                .push(format!("\n#if CUDA_VERSION >= {since}\n{} &&\n#endif\ntrue", claim.join(" && ")));
        }
        self
    }

    #[rustfmt::skip]
    fn with_hooks_layouts(mut self) -> Self {
        self.claims.extend(layout!(MemPoolProperties, "CUmemPoolProps",
            kind = "allocType", handle_types = "handleTypes", place = "location", max_size = "maxSize", usage = "usage"));
        self.claims.extend(layout!(Copy2D, "CUDA_MEMCPY2D_v2",
            to.x = "dstXInBytes", to.y = "dstY", to.memory_type = "dstMemoryType", to.device = "dstDevice",
            to.pitch = "dstPitch", width = "WidthInBytes", height = "Height"));
        for (theirs, context) in [("CUDA_MEMCPY3D_v2", "reserved1"), ("CUDA_MEMCPY3D_PEER", "dstContext")] {
            self.claims.extend(layout!(Copy3D, theirs,
                to.x = "dstXInBytes", to.y = "dstY", to.memory_type = "dstMemoryType", to.device = "dstDevice",
                to.context = context, to.pitch = "dstPitch", to.height = "dstHeight", width = "WidthInBytes",
                height = "Height", depth = "Depth"));
        }
        self
    }

    /// A pointer cannot be compared at compile time, but the text of its macro can.
    fn with_stream(mut self, name: &str, cast: &str, stream: Stream) -> Self {
        self.claims.push(format!("std::string_view(EXPANDED({name})) == TEXT(({cast}{}))", stream.0));
        self
    }

    fn with_layouts(mut self, prefix: &str, handle_types: &str) -> Self {
        let mem = if prefix == "CU" { "CUmem" } else { "hipMem" };
        self.claims.extend(layout!(MemoryLocation, format!("{mem}Location"), kind = "type", id = "id"));
        self.claims.extend(layout!(
            AccessDescriptor,
            format!("{mem}AccessDesc"),
            place = "location",
            flags = "flags"
        ));
        self.claims.extend(layout!(
            PageProperties,
            format!("{mem}AllocationProp"),
            kind = "type",
            handle_types = handle_types,
            place = "location",
            windows_only = "win32HandleMetaData",
            compression = "allocFlags.compressionType",
            rdma = "allocFlags.gpuDirectRDMACapable",
            usage = "allocFlags.usage"
        ));
        self
    }

    /// Fails with the compiler's messages.
    fn compile(&self) -> Result<(), String> {
        let folder =
            std::env::var("GPUARENA_TEST_HEADERS").expect("GPUARENA_TEST_HEADERS names the include folder");
        let mut compiler = Command::new("c++")
            .args(["-std=c++17", "-fsyntax-only", "-isystem", &folder, "-x", "c++", "-"])
            .stdin(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let claims: String =
            self.claims.iter().map(|claim| format!("static_assert({claim}, {claim:?});\n")).collect();
        write!(compiler.stdin.take().unwrap(), "{}{SHAPES_IN_CPP}{claims}", self.preamble).unwrap();
        let output = compiler.wait_with_output().unwrap();
        if output.status.success() {
            Ok(())
        } else {
            Err(String::from_utf8_lossy(&output.stderr).into_owned())
        }
    }

    fn assert_agree(&self) {
        self.compile().unwrap_or_else(|complaints| panic!("{complaints}"));
    }
}

#[test]
#[ignore = "needs CUDA's headers: run make check"]
fn declarations_match_cuda() {
    let mut headers = Headers::cuda();
    headers.assert_agree();
    headers.claims.push(format!("matches<{}>(cuCtxGetCurrent)", <&mut i32>::CODE));
    assert!(headers.compile().unwrap_err().contains("cuCtxGetCurrent"), "a wrong signature went unnoticed");
}

/// `make check` has the headers of CUDA 13.0. After changing one of these hooks, run the test above on newer ones.
#[test]
fn only_two_kinds_of_capture_are_newer_than_cuda_13_0() {
    for name in hooks::all().filter(|hook| hook.since > 13000).map(|hook| hook.signature.names[0]) {
        assert!(name.contains("CaptureToCig") || name.contains("Recapture"), "{name} is never compared");
    }
}

#[test]
#[ignore = "needs ROCm 5's headers: run make check"]
fn declarations_match_rocm_5() {
    // The first releases have no user objects, and describe pages differently, which is why we map none there.
    Headers::hip(&["UserObject", "hipMemCreate", "hipMemGetAllocationGranularity", "hipStreamGetId"])
        .assert_agree();
}

#[test]
#[ignore = "needs ROCm 6's headers: run make check"]
fn declarations_match_rocm_6() {
    Headers::hip(&["hipStreamGetId"]).with_layouts("hip", "requestedHandleType").assert_agree();
}

#[test]
#[ignore = "needs ROCm 7's headers: run make check"]
fn declarations_match_rocm_7() {
    Headers::hip(&[]).with_layouts("hip", "requestedHandleType").assert_agree();
}
