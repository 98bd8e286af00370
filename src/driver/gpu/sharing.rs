//! Shares pages as file descriptors, and slabs through the driver's legacy IPC calls.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};

use gpuarena_gpu_sys::{self as sys, CUipcMemHandle, ask};

use super::Gpu;
use crate::base::{Address, Error, Location, Result, Status};
use crate::driver::{PageHandle, SharedPage, SharedSlab, Sharing};

impl Gpu {
    fn sharing_api(&self) -> &'static sys::Sharing {
        self.runtime.sharing.as_ref().expect("`Driver::sharing` has checked for the functions")
    }
}

impl Sharing for Gpu {
    fn exports_pages(&self, location: Location) -> bool {
        self.mapper.as_ref().is_some_and(|mapper| mapper.are_shareable(location))
    }

    fn export_page(&self, page: PageHandle) -> Result<SharedPage> {
        // SAFETY: for this kind of handle the driver writes an `int`.
        let export_to = |file: &mut RawFd| unsafe {
            (self.sharing_api().export_page)(std::ptr::from_mut(file).cast(), page.0, sys::FILE_DESCRIPTOR, 0)
        };
        let export = || ask(export_to);
        let outcome = match self.runtime.api.relaxed(export) {
            Err(code) if code.blames_context() => self.reach.own.run_relaxed(export),
            other => other,
        };
        let file = self.runtime.check("export a page", outcome)?;
        // SAFETY: the descriptor is new, and the driver leaves it to us.
        Ok(SharedPage { file: unsafe { OwnedFd::from_raw_fd(file) }, offset: 0 })
    }

    fn import_page(&self, shared: SharedPage, _: usize) -> Result<PageHandle> {
        let file = shared.file.as_raw_fd() as usize;
        let import = |page: &mut _| (self.sharing_api().import_page)(page, file, sys::FILE_DESCRIPTOR);
        self.runtime.check("import a page", self.mapping(|_| ask(import))).map(PageHandle)
    }

    /// An upstream allocator's slab may be a slice of the driver's allocation, so this asks where that starts.
    fn export_slab(&self, address: Address) -> Result<(SharedSlab, usize)> {
        let (api, mut handle) = (self.sharing_api(), CUipcMemHandle { reserved: [0; 64] });
        let exported = self.reach.own.run_relaxed(|| {
            let start = ask(|start| (api.address_range)(start, &mut 0, address.0))?;
            (api.export_allocation)(&mut handle, start).outcome().map(|()| start)
        });
        let start = self.runtime.check("export a slab", exported)?;
        Ok((SharedSlab(handle.reserved.map(|byte| byte as u8)), address.0 - start))
    }

    fn open_slab(&self, shared: SharedSlab) -> Result<Address> {
        let handle = CUipcMemHandle { reserved: shared.0.map(|byte| byte as _) };
        let open = |start: &mut _| (self.sharing_api().open_allocation)(start, handle, sys::LAZY_PEER_ACCESS);
        match self.reach.own.run_relaxed(|| ask(open)) {
            Err(sys::INVALID_CONTEXT) => Err(Error::new(
                Status::Unsupported,
                "the driver does not open a slab in the process that owns it; use the block's own address",
            )),
            other => self.runtime.check("open another process's slab", other).map(Address),
        }
    }

    unsafe fn close_slab(&self, start: Address) -> Result<()> {
        // SAFETY: the caller's promise.
        let close = || unsafe { (self.sharing_api().close_allocation)(start.0) }.outcome();
        self.runtime.check("close another process's slab", self.reach.own.run_relaxed(close))
    }
}
