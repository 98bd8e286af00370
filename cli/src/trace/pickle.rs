//! Reads a Python pickle as data. It knows only numbers, texts, lists, tuples and dicts, so nothing in a file can run.
//!
//! A pickle refers to a value many times over, and may nest values in themselves. Here a container is an index, so
//! sharing costs nothing and nothing recurses. The crates for pickles copy what is shared, which a small file can make
//! take any amount of memory.

use std::borrow::Cow;
use std::io::{self, BufReader, ErrorKind, Read};

use anyhow::{Context, Result, bail, ensure};

/// It keeps every index within 32 bits.
const MOST_BYTES: u64 = u32::MAX as u64;
/// A snapshot has six levels.
const MOST_LEVELS: u8 = 64;
/// Python puts a list's items into it a thousand at a time, so only a long tuple leaves more values waiting.
const MOST_WAITING: usize = 100_000;
/// The rest of a longer text or dict is not looked at, so that one which is shared costs little each time.
const LONGEST_TEXT: u64 = 4096;
const MOST_KEYS: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Value {
    Number(u64),
    Text {
        start: u32,
        length: u32,
    },
    /// A list or a tuple.
    List(u32),
    Dict(u32),
    /// Anything that a snapshot's reader has no use for, such as `None`, a float or a negative number.
    Other,
}

#[derive(Default)]
pub struct Pickle {
    texts: Vec<u8>,
    /// The items of each list, or the keys and values of each dict in turn.
    containers: Vec<Vec<Value>>,
}

impl Pickle {
    /// Returns the pickle, and the value that it holds.
    pub fn read(input: impl Read) -> Result<(Self, Value)> {
        let input = BufReader::new(input).take(MOST_BYTES);
        let (pickle, levels, stack, marks, memo) = Default::default();
        let mut machine = Machine { input, pickle, levels, stack, marks, memo };
        loop {
            let at = MOST_BYTES - machine.input.limit();
            match machine.step() {
                Ok(None) => {}
                Ok(Some(root)) => {
                    // The checksum of a compressed file comes after its data.
                    io::copy(&mut machine.input, &mut io::sink())?;
                    return Ok((machine.pickle, root));
                }
                Err(_) if machine.input.limit() == 0 => {
                    bail!("the pickle is larger than 4 GiB, the limit for one")
                }
                Err(error) => match error.downcast_ref::<io::Error>().map(io::Error::kind) {
                    Some(ErrorKind::UnexpectedEof) => bail!("the pickle is cut short after {at} bytes"),
                    Some(_) => return Err(error),
                    None => bail!("byte {at} of the pickle: {error}"),
                },
            }
        }
    }

    pub fn list(&self, value: Value) -> Option<&[Value]> {
        let Value::List(index) = value else { return None };
        Some(&self.containers[index as usize])
    }

    pub fn get(&self, dict: Value, key: &str) -> Option<Value> {
        let Value::Dict(index) = dict else { return None };
        let mut pairs = self.containers[index as usize].chunks_exact(2).take(MOST_KEYS);
        pairs.find(|pair| self.bytes(pair[0]) == Some(key.as_bytes())).map(|pair| pair[1])
    }

    pub fn number_at(&self, dict: Value, key: &str) -> Option<usize> {
        let Value::Number(number) = self.get(dict, key)? else { return None };
        number.try_into().ok()
    }

    /// It is empty if the dict has no text there.
    pub fn text_at(&self, dict: Value, key: &str) -> Cow<'_, str> {
        String::from_utf8_lossy(self.get(dict, key).and_then(|text| self.bytes(text)).unwrap_or_default())
    }

    fn bytes(&self, value: Value) -> Option<&[u8]> {
        let Value::Text { start, length } = value else { return None };
        Some(&self.texts[start as usize..][..length as usize])
    }
}

struct Machine<R> {
    input: io::Take<BufReader<R>>,
    pickle: Pickle,
    /// How many levels each container had when it was last filled.
    levels: Vec<u8>,
    stack: Vec<Value>,
    /// The heights of the stack at which the open runs of items start.
    marks: Vec<usize>,
    memo: Vec<Value>,
}

impl<R: Read> Machine<R> {
    /// Carries out one instruction of protocols 2 to 5. Returns the result at the last.
    fn step(&mut self) -> Result<Option<Value>> {
        let code = self.number(1)? as u8;
        // Most instructions come in variants, whose argument has 1, 2, 4 or 8 bytes.
        let argument = self.number(match code {
            0x80 | b'K' | 0x8a | 0x8c | b'C' | b'U' | b'q' | b'h' => 1,
            b'M' => 2,
            b'J' | 0x8b | b'X' | b'B' | b'T' | b'r' | b'j' => 4,
            0x95 | b'G' | 0x8d | 0x8e => 8,
            _ => 0,
        })?;
        let value = match code {
            b'.' => return self.stack.pop().context("it holds no value").map(Some),
            b'J' if (argument as i32) < 0 => Value::Other,
            b'K' | b'M' | b'J' => Value::Number(argument),
            0x8a | 0x8b => self.long(argument)?,
            0x8c | b'X' | 0x8d | b'C' | b'B' | 0x8e | b'U' | b'T' => self.text(argument)?,
            b'N' | b'G' | 0x88 | 0x89 => Value::Other,
            b']' | b')' | 0x8f => Value::List(self.container()),
            b'}' => Value::Dict(self.container()),
            0x85..=0x87 => self.tuple(self.stack.len().checked_sub(usize::from(code - 0x84)))?,
            b't' | 0x91 => {
                let mark = self.marks.pop();
                self.tuple(mark)?
            }
            b'h' | b'j' => {
                *self.memo.get(argument as usize).context("it refers to a value that it never stored")?
            }
            _ => return self.arrange(code, argument as usize).map(|()| None),
        };
        ensure!(
            self.stack.len() < MOST_WAITING,
            "it piles up more than {MOST_WAITING} values, the limit for a pickle"
        );
        self.stack.push(value);
        Ok(None)
    }

    /// Carries out an instruction that makes no new value.
    fn arrange(&mut self, code: u8, argument: usize) -> Result<()> {
        match code {
            // The protocol's number, and the length of a frame.
            0x80 | 0x95 => {}
            b'(' => {
                ensure!(self.marks.len() < MOST_LEVELS.into(), too_deep());
                self.marks.push(self.stack.len());
            }
            0x94 | b'q' | b'r' => {
                let top = *self.stack.last().context("it stores a value that is not there")?;
                match self.memo.get_mut(argument).filter(|_| code != 0x94) {
                    Some(stored) => *stored = top,
                    None => self.memo.push(top),
                }
                ensure!(argument < self.memo.len(), "it stores values out of order");
            }
            b'a' | b's' | b'e' | b'u' | 0x90 => {
                let from = match code {
                    b'a' => self.stack.len().checked_sub(1),
                    b's' => self.stack.len().checked_sub(2),
                    _ => self.marks.pop(),
                };
                let target = from.and_then(|from| self.stack.get(from.checked_sub(1)?));
                let (Some(&Value::List(index) | &Value::Dict(index)), Some(from)) = (target, from) else {
                    bail!("it adds to something that is no list or dict");
                };
                self.fill(index, from)?;
            }
            b'c' | 0x93 | b'R' | b'b' | b'i' | b'o' | 0x81..=0x84 | 0x92 | b'P' | b'Q' => {
                bail!("it would load a class or run a function, and a memory snapshot holds only plain data")
            }
            _ => bail!("{code:#04x} is no instruction for plain data"),
        }
        Ok(())
    }

    fn number(&mut self, bytes: usize) -> io::Result<u64> {
        let mut digits = [0; 8];
        self.input.read_exact(&mut digits[..bytes]).map(|()| u64::from_le_bytes(digits))
    }

    /// Reads an integer of any length, in two's complement.
    fn long(&mut self, bytes: u64) -> Result<Value> {
        let mut digits = [0; 16];
        let Some(used) = digits.get_mut(..bytes as usize) else {
            return self.skip(bytes).map(|()| Value::Other);
        };
        self.input.read_exact(used)?;
        let is_negative = used.last().is_some_and(|&last| last >= 0x80);
        Ok(u128::from_le_bytes(digits)
            .try_into()
            .ok()
            .filter(|_| !is_negative)
            .map_or(Value::Other, Value::Number))
    }

    fn text(&mut self, bytes: u64) -> Result<Value> {
        let (start, length) = (self.pickle.texts.len(), bytes.min(LONGEST_TEXT));
        self.pickle.texts.resize(start + length as usize, 0);
        self.input.read_exact(&mut self.pickle.texts[start..])?;
        self.skip(bytes - length).map(|()| Value::Text { start: start as u32, length: length as u32 })
    }

    fn skip(&mut self, bytes: u64) -> Result<()> {
        let is_whole =
            bytes == 0 || io::copy(&mut self.input.by_ref().take(bytes), &mut io::sink())? == bytes;
        if is_whole { Ok(()) } else { Err(io::Error::from(ErrorKind::UnexpectedEof).into()) }
    }

    fn container(&mut self) -> u32 {
        self.pickle.containers.push(Vec::new());
        self.levels.push(1);
        self.levels.len() as u32 - 1
    }

    fn tuple(&mut self, from: Option<usize>) -> Result<Value> {
        let from = from.filter(|&from| from <= self.stack.len()).context("a tuple lacks its items")?;
        let index = self.container();
        self.fill(index, from).map(|()| Value::List(index))
    }

    /// Moves the top of the stack, from the height `from`, into a container.
    fn fill(&mut self, container: u32, from: usize) -> Result<()> {
        let levels_of = |item: &Value| match *item {
            Value::List(index) | Value::Dict(index) => self.levels[index as usize],
            _ => 0,
        };
        let levels = self.stack[from..].iter().map(levels_of).max().unwrap_or(0) + 1;
        ensure!(levels <= MOST_LEVELS, too_deep());
        self.levels[container as usize] = levels.max(self.levels[container as usize]);
        self.pickle.containers[container as usize].extend(self.stack.drain(from..));
        Ok(())
    }
}

fn too_deep() -> String {
    format!("it nests more than {MOST_LEVELS} levels, the limit for a pickle")
}
