//! Blocks that are shared between processes.

/// The import does not hold the block: once the exporter frees it, its bytes may become another block's. The mapping
/// stays valid until it is closed. This is for a cache that keeps mappings for longer than their blocks live.
pub const GPUARENA_IMPORT_WEAK: u32 = 1;

/// Names an exported block. Copy it to another process in any way. It includes a secret, so do not log it.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct gpuarena_ipc_handle {
    pub bytes: [u8; 64],
}

impl Default for gpuarena_ipc_handle {
    fn default() -> Self {
        Self { bytes: [0; 64] }
    }
}
