//! A set that only grows, and that threads read and extend without a lock.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use once_cell::race::OnceBox;

const ROOT_BITS: u32 = 12;
const CHILD_BITS: u32 = 2;

/// A trie over the bits of a hash, with a value in every node. A node never moves, so references to values last.
pub struct Interned<T>([OnceBox<Node<T>>; 1 << ROOT_BITS]);

struct Node<T> {
    hash: u64,
    value: T,
    children: [OnceBox<Node<T>>; 1 << CHILD_BITS],
}

impl<T> Interned<T> {
    pub const fn new() -> Self {
        Self([const { OnceBox::new() }; 1 << ROOT_BITS])
    }

    #[inline(always)]
    pub fn get(&self, hash: u64, is_it: impl Fn(&T) -> bool) -> Option<&T> {
        self.search(hash, is_it, OnceBox::get)
    }

    /// `is_it` must accept what `new` returns. `new` may run more than once if threads race.
    #[inline(always)]
    pub fn get_or_insert(&self, hash: u64, is_it: impl Fn(&T) -> bool, new: impl Fn() -> T) -> &T {
        let node = || Box::new(Node { hash, value: new(), children: Default::default() });
        self.search(hash, is_it, |slot| Some(slot.get_or_init(node))).expect("an empty slot is filled")
    }

    #[inline(always)]
    fn search<'a>(
        &'a self,
        hash: u64,
        is_it: impl Fn(&T) -> bool,
        open: impl Fn(&'a OnceBox<Node<T>>) -> Option<&'a Node<T>>,
    ) -> Option<&'a T> {
        let (mut slot, mut rest) = (&self.0[(hash >> (u64::BITS - ROOT_BITS)) as usize], hash << ROOT_BITS);
        loop {
            let node = open(slot)?;
            if node.hash == hash && is_it(&node.value) {
                return Some(&node.value);
            }
            (slot, rest) = (&node.children[(rest >> (u64::BITS - CHILD_BITS)) as usize], rest << CHILD_BITS);
        }
    }
}

/// Adds a word to a hash. The top bits are the best mixed, and the trie uses them first.
#[inline(always)]
pub fn mix(hash: u64, word: u64) -> u64 {
    (hash.rotate_left(26) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

pub fn hash_text(text: &str) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn racing_threads_get_one_copy_of_each_value_even_if_hashes_collide() {
        let set = Interned::<u64>::new();
        let insert =
            |value| std::ptr::from_ref(set.get_or_insert(mix(0, value / 3), |&v| v == value, || value));
        let addresses = || (0..30_000).map(|value| insert(value).addr()).collect::<Vec<_>>();
        let [first, second] =
            std::thread::scope(|scope| [(); 2].map(|()| scope.spawn(addresses)).map(|t| t.join().unwrap()));
        assert!(first == second);
        assert_eq!(set.get(mix(0, 7), |&value| value == 22), Some(&22));
        assert_eq!(set.get(mix(0, 7), |&value| value == 24), None);
    }
}
