//! What an importer asks and an exporter answers. Each request has one reply, which repeats the request's number, so the
//! exporter never has to wait for an importer.

use super::handle::{Token, bytes_of, words_of};
use super::socket::Packet;
use crate::base::{Error, Location, Result, Status};
use crate::driver::{SharedPage, SharedSlab};

/// The statuses that keep their meaning in the importer. The last one stands for any other.
const STATUSES: [Status; 4] =
    [Status::InvalidPointer, Status::OutOfMemory, Status::Unsupported, Status::Driver];

/// The importer chooses each lease's number.
#[derive(Clone, Copy)]
pub(super) enum Request {
    Lease { lease: u64, secret: Token },
    Pages { lease: u64, first: usize },
    Return { lease: u64 },
}

/// Where a block lies in its memory.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    pub size: usize,
    /// The bytes before the block, in its first page or its slab.
    pub offset: usize,
    pub location: Location,
    pub slab: Option<SharedSlab>,
}

pub(super) enum Reply {
    Leased(Layout),
    /// The next few pages, each with its size.
    Pages(Vec<(SharedPage, usize)>),
    Returned,
}

impl Request {
    pub fn pack(self, number: u64) -> Packet {
        let [kind, lease, first, second] = match self {
            Self::Lease { lease, secret: Token([first, second]) } => [1, lease, first, second],
            Self::Pages { lease, first } => [2, lease, first as u64, 0],
            Self::Return { lease } => [3, lease, 0, 0],
        };
        Packet { bytes: bytes_of(&[number, kind, lease, first, second]), files: Vec::new() }
    }

    pub fn unpack(packet: &Packet) -> Option<Self> {
        match words_of(&packet.bytes) {
            [_, 1, lease, first, second] => Some(Self::Lease { lease, secret: Token([first, second]) }),
            [_, 2, lease, first, _] => Some(Self::Pages { lease, first: first as usize }),
            [_, 3, lease, ..] => Some(Self::Return { lease }),
            _ => None,
        }
    }
}

impl Reply {
    pub fn pack(reply: Result<Self>, number: u64) -> Packet {
        let (mut bytes, mut files) = (bytes_of(&[number]), Vec::new());
        match reply {
            Ok(Self::Leased(Layout { size, offset, location, slab })) => {
                bytes.extend(bytes_of(&[1, size as u64, offset as u64, (location == Location::Host).into()]));
                bytes.extend(slab.iter().flat_map(|slab| slab.0));
            }
            Ok(Self::Pages(pages)) => {
                bytes.extend(bytes_of(&[2]));
                for (SharedPage { file, offset }, size) in pages {
                    bytes.extend(bytes_of(&[offset, size as u64]));
                    files.push(file);
                }
            }
            Ok(Self::Returned) => bytes.extend(bytes_of(&[3])),
            Err(error) => {
                let status = STATUSES.iter().position(|&status| status == error.status());
                bytes.extend(bytes_of(&[0, status.unwrap_or(STATUSES.len() - 1) as u64]));
                bytes.extend(error.message().bytes());
            }
        }
        Packet { bytes, files }
    }

    pub fn unpack(Packet { bytes, files }: Packet) -> Result<Self> {
        let after = |words: usize| bytes.get(8 * words..).unwrap_or_default();
        match words_of(after(1)) {
            [1, size, offset, on_host] => Ok(Self::Leased(Layout {
                size: size as usize,
                offset: offset as usize,
                location: if on_host == 0 { Location::Device } else { Location::Host },
                slab: after(5).try_into().ok().map(SharedSlab),
            })),
            [2, ..] => {
                let places = after(2).chunks(16).map(words_of);
                let page =
                    |(file, [offset, size]): (_, [u64; 2])| (SharedPage { file, offset }, size as usize);
                Ok(Self::Pages(files.into_iter().zip(places).map(page).collect()))
            }
            [3, ..] => Ok(Self::Returned),
            [0, status, ..] if (status as usize) < STATUSES.len() => {
                Err(Error::new(STATUSES[status as usize], String::from_utf8_lossy(after(3))))
            }
            _ => Err(garbled()),
        }
    }
}

pub(super) fn number_of(packet: &Packet) -> u64 {
    words_of::<1>(&packet.bytes)[0]
}

pub(super) fn garbled() -> Error {
    Error::new(
        Status::Internal,
        "the exporter's answer makes no sense; use the same release in both processes",
    )
}
