//! The types that an option can have, to and from text.

use std::path::PathBuf;
use std::time::Duration;

use super::Size;

pub(super) trait Value: Sized {
    /// Stands for the value in help and docs.
    const PLACEHOLDER: &'static str;
    /// Whether the key without a value means `true`.
    const IS_SWITCH: bool = false;

    fn read(text: &str) -> Result<Self, String>;
    /// Returns `None` for an option that is not set.
    fn write(&self) -> Option<String>;
}

macro_rules! words {
    ($(#[$doc:meta])* $name:ident { $first:ident = $first_word:literal $(, $variant:ident = $word:literal)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $name { $first $(, $variant)* }

        impl $name {
            pub const ALL: &[Self] = &[Self::$first $(, Self::$variant)*];

            pub fn name(self) -> &'static str {
                match self { Self::$first => $first_word $(, Self::$variant => $word)* }
            }
        }

        impl Value for $name {
            const PLACEHOLDER: &'static str = concat!($first_word $(, "|", $word)*);

            fn read(text: &str) -> Result<Self, String> {
                let found = Self::ALL.iter().find(|word| word.name().eq_ignore_ascii_case(text));
                found.copied().ok_or_else(|| format!("choose one of {}", Self::PLACEHOLDER.replace('|', ", ")))
            }

            fn write(&self) -> Option<String> {
                Some(self.name().into())
            }
        }
    };
}

words! {
    /// Whose memory a pool manages.
    Backend { Cuda = "cuda", Hip = "hip", Host = "host" }
}

words! {
    /// Where a pool's physical memory comes from: the virtual memory API, or plain allocations.
    PageMode { Auto = "auto", Virtual = "virtual", Slabs = "slabs" }
}

impl<T: Value> Value for Option<T> {
    const PLACEHOLDER: &'static str = T::PLACEHOLDER;
    const IS_SWITCH: bool = T::IS_SWITCH;

    fn read(text: &str) -> Result<Self, String> {
        T::read(text).map(Some)
    }

    fn write(&self) -> Option<String> {
        self.as_ref()?.write()
    }
}

impl Value for Size {
    const PLACEHOLDER: &'static str = "SIZE";

    fn read(text: &str) -> Result<Self, String> {
        text.parse()
    }

    fn write(&self) -> Option<String> {
        Some(self.to_string())
    }
}

impl Value for Duration {
    const PLACEHOLDER: &'static str = "TIME";

    fn read(text: &str) -> Result<Self, String> {
        humantime::parse_duration(&text.to_lowercase())
            .map_err(|why| format!("{why}; write a time such as 30s"))
    }

    fn write(&self) -> Option<String> {
        Some(humantime::format_duration(*self).to_string())
    }
}

impl Value for bool {
    const PLACEHOLDER: &'static str = "true|false";
    const IS_SWITCH: bool = true;

    fn read(text: &str) -> Result<Self, String> {
        match text.to_ascii_lowercase().as_str() {
            "true" | "on" | "yes" | "1" => Ok(true),
            "false" | "off" | "no" | "0" => Ok(false),
            _ => Err("choose true or false".into()),
        }
    }

    fn write(&self) -> Option<String> {
        Some(self.to_string())
    }
}

impl Value for usize {
    const PLACEHOLDER: &'static str = "NUMBER";

    fn read(text: &str) -> Result<Self, String> {
        text.parse().map_err(|_| format!("not a whole number from 0 to {}", Self::MAX))
    }

    fn write(&self) -> Option<String> {
        Some(self.to_string())
    }
}

/// A device's ordinal.
impl Value for i32 {
    const PLACEHOLDER: &'static str = "DEVICE";

    fn read(text: &str) -> Result<Self, String> {
        let ordinal = text.trim().parse().ok().filter(|ordinal| *ordinal >= 0);
        ordinal.ok_or_else(|| "not a device; devices are numbered from 0".into())
    }

    fn write(&self) -> Option<String> {
        Some(self.to_string())
    }
}

impl Value for Vec<i32> {
    const PLACEHOLDER: &'static str = "DEVICE+DEVICE";

    fn read(text: &str) -> Result<Self, String> {
        let mut devices = text.split(['+', ',']).map(i32::read).collect::<Result<Self, _>>()?;
        devices.sort_unstable();
        devices.dedup();
        Ok(devices)
    }

    fn write(&self) -> Option<String> {
        (!self.is_empty()).then(|| self.iter().map(i32::to_string).collect::<Vec<_>>().join("+"))
    }
}

impl Value for PathBuf {
    const PLACEHOLDER: &'static str = "PATH";

    fn read(text: &str) -> Result<Self, String> {
        if text.is_empty() { Err("name a file".into()) } else { Ok(text.into()) }
    }

    fn write(&self) -> Option<String> {
        Some(self.display().to_string())
    }
}
