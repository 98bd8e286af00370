//! The 64 bytes that name an exported block.

use rustix::rand::{GetRandomFlags, getrandom};

use super::socket::system_error;
use crate::base::{Error, Result, Status};

/// Its last byte is the version of the handle and of the messages.
const MARK: u64 = u64::from_le_bytes(*b"gpuaren1");

/// A number that nobody can guess.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Token(pub [u64; 2]);

impl Token {
    pub fn random() -> Result<Self> {
        let mut bytes = [0; 16];
        rustix::io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))
            .map_err(|errno| system_error("get random bytes", errno))?;
        Ok(Self(words_of(&bytes)))
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct IpcHandle {
    /// The name of the exporter's socket, which every user can see.
    pub(super) exporter: Token,
    pub(super) secret: Token,
    /// It serves only messages, because process ids repeat between containers.
    pub(super) process: u64,
    backend: u64,
}

impl IpcHandle {
    pub(super) fn new(exporter: Token, backend: &str) -> Result<Self> {
        let (process, backend) = (std::process::id().into(), word_of(backend));
        Ok(Self { exporter, secret: Token::random()?, process, backend })
    }

    /// Returns whether `bytes` begin as our handles do, damaged or not.
    pub fn is_marked(bytes: &[u8; 64]) -> bool {
        words_of(bytes) == [MARK]
    }

    pub fn read(bytes: &[u8; 64]) -> Result<Self> {
        let [_, backend, process, name0, name1, secret0, secret1] = words_of(bytes);
        let handle =
            Self { exporter: Token([name0, name1]), secret: Token([secret0, secret1]), process, backend };
        if handle.bytes() == *bytes {
            return Ok(handle);
        }
        let fault = if Self::is_marked(bytes) { "is damaged" } else { "is damaged, or is not gpuarena's" };
        let message = format!("the handle {fault}; pass all 64 bytes that gpuarena_export gave");
        Err(Error::new(Status::InvalidArgument, message))
    }

    /// The last word is the sum of the others.
    pub fn bytes(self) -> [u8; 64] {
        let Self { exporter: Token([name0, name1]), secret: Token([secret0, secret1]), process, backend } =
            self;
        let mut words = [MARK, backend, process, name0, name1, secret0, secret1, 0];
        words[7] = words.into_iter().fold(0, u64::wrapping_add);
        bytes_of(&words).try_into().expect("eight words are 64 bytes")
    }

    pub(super) fn require_backend(self, ours: &str) -> Result<()> {
        if self.backend == word_of(ours) {
            return Ok(());
        }
        let theirs = String::from_utf8_lossy(&self.backend.to_le_bytes()).trim_end().to_owned();
        let message =
            format!("the block is of the {theirs} backend, and this pool of {ours}; use backend={theirs}");
        Err(Error::new(Status::InvalidArgument, message))
    }
}

fn word_of(name: &str) -> u64 {
    words_of::<1>(format!("{name:8}").as_bytes())[0]
}

/// Reads the first `N` words. Those that `bytes` lacks are zero.
pub(super) fn words_of<const N: usize>(bytes: &[u8]) -> [u64; N] {
    std::array::from_fn(|index| bytes.as_chunks().0.get(index).map_or(0, |&word| u64::from_le_bytes(word)))
}

pub(super) fn bytes_of(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}
