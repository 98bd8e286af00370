//! Reads functions, files and lines from the modules' files. It never calls the loader, so it works for a library that
//! was unloaded, and on any thread at any time.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::from_ref;
use std::sync::{Mutex, PoisonError};

use gimli::{Dwarf, EndianSlice, NativeEndian};
use object::read::elf::ElfFile64;
use object::{Object, ObjectSection, SymbolMap, SymbolMapName};

use super::modules::Module;
use super::names::{Function, frame_text};
use super::unwind::Site;
use crate::base::run_on_a_full_stack;

/// What is known of each module, by the address of its record.
static KNOWN: Mutex<BTreeMap<usize, Known>> = Mutex::new(BTreeMap::new());

struct Known {
    tables: Option<Tables>,
    places: BTreeMap<usize, Place>,
}

/// The frames of one call instruction. Inlining makes several.
struct Place {
    frames: Vec<String>,
    /// The function that has the instruction is gpuarena's or a runtime's.
    is_hidden: bool,
}

struct Tables {
    symbols: SymbolMap<SymbolMapName<'static>>,
    lines: Option<addr2line::Context<EndianSlice<'static, NativeEndian>>>,
    file: File,
    stamp: Stamp,
}

/// A source file, and a line in it.
type Line<'a> = (&'a str, u32);

/// The length of a file, and when it was last written.
type Stamp = (u64, i64, i64);

/// Returns the frames to show for `sites`, which come innermost first.
pub fn frames_of(sites: &[Option<&'static Site>]) -> Vec<String> {
    let known = &mut *KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
    let sites = || sites.iter().flatten();
    if sites().any(|site| place_of(known, site).is_none()) {
        // The demangler recurses, and takes over 100 KiB for a deep template.
        run_on_a_full_stack(c"gpuarena-names", || sites().for_each(|site| look_up(known, site)));
    }
    // Functions that were inlined into ours may be anybody's, so the innermost calls go whole.
    let places = sites().filter_map(|site| place_of(known, site)).skip_while(|place| place.is_hidden);
    places.flat_map(|place| place.frames.iter().cloned()).collect()
}

fn place_of<'a>(known: &'a BTreeMap<usize, Known>, site: &Site) -> Option<&'a Place> {
    known.get(&from_ref(site.module).addr())?.places.get(&site.address)
}

fn look_up(known: &mut BTreeMap<usize, Known>, site: &Site) {
    let Known { tables, places } = known.entry(from_ref(site.module).addr()).or_insert_with(|| Known {
        tables: without_panic(|| Tables::open(site.module)),
        places: BTreeMap::new(),
    });
    places.entry(site.address).or_insert_with(|| {
        let offset = site.address.wrapping_sub(site.module.layout.bias) as u64;
        let module = site.module.path.file_name().unwrap_or_default().to_string_lossy();
        without_panic(|| tables.as_ref()?.place(offset, &module)).unwrap_or_else(|| Place {
            frames: vec![frame_text(&format!("{offset:#x}"), &module, 0)],
            is_hidden: false,
        })
    });
}

/// A damaged file costs its names, and not the trace's writer or the report.
fn without_panic<T>(read: impl FnOnce() -> Option<T>) -> Option<T> {
    catch_unwind(AssertUnwindSafe(read)).ok().flatten()
}

fn stamp_of(file: &File) -> Option<Stamp> {
    file.metadata().ok().map(|file| (file.len(), file.mtime(), file.mtime_nsec()))
}

impl Tables {
    fn open(module: &Module) -> Option<Self> {
        let file = File::open(module.file()).ok()?;
        // SAFETY: `place` reads the mapping only while the file is unchanged.
        let (stamp, mapping) = (stamp_of(&file)?, unsafe { memmap2::Mmap::map(&file) }.ok()?);
        let contents: &'static [u8] =
            module.was_loaded_from(&mapping).then(|| Box::leak(Box::new(mapping)))?;
        let elf = ElfFile64::<object::NativeEndian>::parse(contents).ok()?;
        // A compressed section counts as missing.
        let section =
            |name| elf.section_by_name(name)?.compressed_data().ok().filter(is_plain).map(|data| data.data);
        let load = |id: gimli::SectionId| {
            Ok::<_, ()>(EndianSlice::new(section(id.name()).unwrap_or(&[]), NativeEndian))
        };
        let lines = Dwarf::load(load).ok().and_then(|dwarf| addr2line::Context::from_dwarf(dwarf).ok());
        Some(Self { symbols: elf.symbol_map(), lines, file, stamp })
    }

    fn place(&self, offset: u64, module: &str) -> Option<Place> {
        // A library may be overwritten once it is unloaded, and reading past its new end would be fatal.
        stamp_of(&self.file).filter(|stamp| *stamp == self.stamp)?;
        let mut calls = self.inlined_calls(offset);
        let symbol = self.symbols.containing(offset).map(|symbol| Function::named(symbol.name()));
        // The symbol's name is the fuller one, since debug information gives a local function no namespace.
        let (function, line) = calls.pop().unwrap_or_default();
        let outermost = symbol.or(function)?;
        let is_hidden = outermost.is_hidden;
        calls.push((Some(outermost), line));
        let shown = calls.into_iter().filter_map(|(function, line)| {
            let (file, line) = line.unwrap_or((module, 0));
            function
                .filter(|function| !function.is_hidden)
                .map(|function| frame_text(&function.name, file, line))
        });
        Some(Place { frames: shown.collect(), is_hidden })
    }

    /// Returns the function, file and line of each call at `offset`, innermost first.
    fn inlined_calls(&self, offset: u64) -> Vec<(Option<Function>, Option<Line<'_>>)> {
        let frames = self.lines.as_ref().and_then(|lines| lines.find_frames(offset).skip_all_loads().ok());
        let Some(mut frames) = frames else { return Vec::new() };
        let calls = std::iter::from_fn(|| frames.next().ok().flatten()).map(|frame| {
            let function =
                frame.function.and_then(|function| Some(Function::named(&function.raw_name().ok()?)));
            (function, frame.location.and_then(|location| location.file.zip(location.line)))
        });
        calls.collect()
    }
}

fn is_plain(section: &object::CompressedData) -> bool {
    section.format == object::CompressionFormat::None
}
