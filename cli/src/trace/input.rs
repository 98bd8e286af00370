//! Tells a file's format by its first bytes, and undoes its compression and its encoding.

use std::io::{self, Cursor, ErrorKind, Read};

use anyhow::{Result, bail};
use encoding_rs::{UTF_16BE, UTF_16LE};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;
use gpuarena::internal::base::MIB;

/// Real traces unpack to between 5 and 50 times their size. A small file may unpack to any multiple.
const MOST_EXPANSION: usize = 200;
const ALWAYS_UNPACKED: usize = 16 * MIB;

const GZIP: &[u8] = b"\x1f\x8b";
const OTHER_FORMATS: [(&[u8], &str); 4] = [
    (b"PK\x03\x04", "a spreadsheet or a zip archive; save or extract it as CSV"),
    (GZIP, "compressed twice with gzip; pipe it through zcat, and give - as the trace"),
    (b"\x28\xb5\x2f\xfd", "compressed with zstd; pipe it through zstdcat, and give - as the trace"),
    (b"\xfd7zXZ", "compressed with xz; pipe it through xzcat, and give - as the trace"),
];

type Contents<'a> = Box<dyn Read + 'a>;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Format {
    #[default]
    Csv,
    /// A memory snapshot from PyTorch.
    Pickle,
    /// A snapshot from gpuarena, such as an out-of-memory dump.
    Json,
}

/// Returns the format and the contents. Text comes as UTF-8, unless it is in some 8-bit encoding.
pub fn open<'a>(input: impl Read + 'a) -> Result<(Format, Contents<'a>)> {
    let (start, input) = peek(input)?;
    let (start, input) = if start.starts_with(GZIP) { peek(Unpacked::new(input))? } else { (start, input) };
    if let Some((_, what)) = OTHER_FORMATS.iter().find(|(magic, _)| start.starts_with(magic)) {
        bail!("the file is {what}");
    }
    let unmarked = match start[..] {
        [0x80, 2..=5, ..] => return Ok((Format::Pickle, input)),
        [1..=255, 0, 1..=255, 0, ..] => Some(UTF_16LE),
        [0, 1..=255, 0, 1..=255, ..] => Some(UTF_16BE),
        _ => None,
    };
    let mut decoder = DecodeReaderBytesBuilder::new();
    decoder.encoding(unmarked).bom_override(true).utf8_passthru(true).strip_bom(true);
    let (start, text) = peek(decoder.build(input))?;
    let is_json = start.iter().filter(|byte| !byte.is_ascii_whitespace()).take(2).eq(b"{\"");
    Ok((if is_json { Format::Json } else { Format::Csv }, text))
}

/// Returns the first bytes of `input`, and all of it.
fn peek<'a>(mut input: impl Read + 'a) -> io::Result<(Vec<u8>, Contents<'a>)> {
    let mut start = Vec::new();
    input.by_ref().take(256).read_to_end(&mut start)?;
    Ok((start.clone(), Box::new(Cursor::new(start).chain(input))))
}

struct Counted<R> {
    input: R,
    bytes: usize,
}

impl<R: Read> Read for Counted<R> {
    fn read(&mut self, to: &mut [u8]) -> io::Result<usize> {
        self.input.read(to).inspect(|count| self.bytes += count)
    }
}

struct Unpacked<R> {
    decoder: MultiGzDecoder<Counted<R>>,
    bytes: usize,
}

impl<R: Read> Unpacked<R> {
    fn new(input: R) -> Self {
        Self { decoder: MultiGzDecoder::new(Counted { input, bytes: 0 }), bytes: 0 }
    }
}

impl<R: Read> Read for Unpacked<R> {
    fn read(&mut self, to: &mut [u8]) -> io::Result<usize> {
        let count = self.decoder.read(to).map_err(|error| match error.kind() {
            ErrorKind::UnexpectedEof => io::Error::other("the gzip data is cut short"),
            ErrorKind::InvalidInput | ErrorKind::InvalidData => {
                io::Error::other(format!("the gzip data is damaged: {error}"))
            }
            _ => error,
        })?;
        self.bytes += count;
        if self.bytes > ALWAYS_UNPACKED.max(MOST_EXPANSION * self.decoder.get_ref().bytes) {
            return Err(io::Error::other(format!(
                "it unpacks to more than {MOST_EXPANSION} times its size, the limit for gzip; if that is right, pipe \
                 it through zcat, and give - as the trace"
            )));
        }
        Ok(count)
    }
}
