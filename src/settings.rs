//! Settings, each defined once: its key in the file, its variable, its flag, its help and its
//! default all come from one entry in a `settings!` block.

mod host_port;

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

pub use host_port::HostPort;
pub(crate) use host_port::parse_address;

/// What a setting can hold, and how people write it.
pub trait Value: Sized {
    /// Stands for the value in help text, such as `SIZE`.
    const HINT: &'static str;
    /// Whether the setting may be given more than once.
    const REPEATS: bool = false;

    /// Reads one value. The error says what was expected.
    fn parse(text: &str) -> Result<Self, String>;

    /// Reads every value given for the setting.
    fn parse_all(texts: &[&str]) -> Result<Self, String> {
        match texts {
            [text] => Self::parse(text.trim()),
            _ => Err("expected one value".to_owned()),
        }
    }

    /// The texts that [`Value::parse_all`] reads back as this value.
    fn show(&self) -> Vec<String>;
}

/// One setting of a group, with its type erased.
pub struct Field<'a> {
    /// The name in `snake_case`.
    pub name: &'static str,
    /// The doc comment, a line for each line of source.
    pub help: &'static str,
    /// See [`Value::HINT`].
    pub hint: &'static str,
    /// See [`Value::REPEATS`].
    pub repeats: bool,
    /// The value that it holds.
    pub value: &'a mut dyn Slot,
}

/// Reads and writes a [`Value`] of any type as text.
pub trait Slot {
    /// Replaces the value, or says what was expected.
    fn set(&mut self, texts: &[&str]) -> Result<(), String>;
    /// See [`Value::show`].
    fn get(&self) -> Vec<String>;
}

impl<T: Value> Slot for T {
    fn set(&mut self, texts: &[&str]) -> Result<(), String> {
        *self = T::parse_all(texts)?;
        Ok(())
    }

    fn get(&self) -> Vec<String> {
        self.show()
    }
}

/// A setting whose value cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{name}: {reason}")]
pub struct Invalid {
    /// The setting's name.
    pub name: String,
    /// What is wrong, and what would do.
    pub reason: String,
}

/// A group of settings.
pub trait Settings {
    /// Every setting, in the order of declaration.
    fn fields(&mut self) -> Vec<Field<'_>>;
    /// Checks each setting against its declared range.
    fn check_ranges(&self) -> Result<(), Invalid>;
}

/// Declares a struct of settings. An entry is `name: Type = default`, optionally followed by
/// `=> low..=high`, and ends with a comma.
macro_rules! settings {
    (
        $(#[$meta:meta])*
        pub struct $group:ident {
            $(
                $(#[doc = $doc:literal])+
                $name:ident: $kind:ty = $default:expr $(=> $range:expr)?,
            )+
        }
    ) => {
        $(#[$meta])*
        #[derive(Clone, Debug, PartialEq)]
        pub struct $group {
            $($(#[doc = $doc])+ pub $name: $kind,)+
        }

        impl Default for $group {
            fn default() -> Self {
                Self { $($name: $default,)+ }
            }
        }

        impl $crate::settings::Settings for $group {
            fn fields(&mut self) -> Vec<$crate::settings::Field<'_>> {
                vec![$($crate::settings::Field {
                    name: stringify!($name),
                    help: concat!($($doc, "\n",)+),
                    hint: <$kind as $crate::settings::Value>::HINT,
                    repeats: <$kind as $crate::settings::Value>::REPEATS,
                    value: &mut self.$name,
                },)+]
            }

            fn check_ranges(&self) -> Result<(), $crate::settings::Invalid> {
                $($($crate::settings::check_range(stringify!($name), &self.$name, $range)?;)?)+
                Ok(())
            }
        }
    };
}
pub(crate) use settings;

pub(crate) fn check_range<T: Value + PartialOrd>(
    name: &str,
    value: &T,
    range: RangeInclusive<T>,
) -> Result<(), Invalid> {
    if range.contains(value) {
        return Ok(());
    }
    let [value, low, high] = [value, range.start(), range.end()].map(|each| each.show().concat());
    let reason = format!("{value} is not between {low} and {high}");
    Err(Invalid { name: name.to_owned(), reason })
}

/// A number of bytes, written with a unit: `1472`, `64KiB`, `256MiB`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Size(pub usize);

impl Size {
    /// `count` times 1,024 bytes.
    pub const fn kib(count: usize) -> Self {
        Self(count << 10)
    }

    /// `count` times 1,048,576 bytes.
    pub const fn mib(count: usize) -> Self {
        Self(count << 20)
    }
}

impl Value for Size {
    const HINT: &'static str = "SIZE";

    fn parse(text: &str) -> Result<Self, String> {
        let size = text.parse::<bytesize::ByteSize>().ok();
        size.and_then(|size| usize::try_from(size.as_u64()).ok())
            .map(Self)
            .ok_or_else(|| "expected a size such as 1472, 64KiB or 256MiB".to_owned())
    }

    fn show(&self) -> Vec<String> {
        let exact = [(30, "GiB"), (20, "MiB"), (10, "KiB")]
            .into_iter()
            .find(|(shift, _)| self.0 > 0 && self.0.trailing_zeros() >= *shift);
        let (shift, unit) = exact.unwrap_or((0, "B"));
        vec![format!("{}{unit}", self.0 >> shift)]
    }
}

impl Value for Duration {
    const HINT: &'static str = "TIME";

    fn parse(text: &str) -> Result<Self, String> {
        if text.eq_ignore_ascii_case("off") {
            return Ok(Self::ZERO);
        }
        humantime::parse_duration(&text.to_ascii_lowercase())
            .map_err(|_| "expected a time with a unit, such as 250ms, 30s or 1h".to_owned())
    }

    fn show(&self) -> Vec<String> {
        vec![humantime::format_duration(*self).to_string().replace(' ', "")]
    }
}

impl Value for bool {
    const HINT: &'static str = "BOOL";

    fn parse(text: &str) -> Result<Self, String> {
        text.to_ascii_lowercase().parse().map_err(|_| "expected true or false".to_owned())
    }

    fn show(&self) -> Vec<String> {
        shown(self)
    }
}

impl Value for PathBuf {
    const HINT: &'static str = "PATH";

    fn parse(text: &str) -> Result<Self, String> {
        Ok(text.into())
    }

    fn show(&self) -> Vec<String> {
        shown(self.display())
    }
}

/// The word `off` stands for `None`.
impl<T: Value> Value for Option<T> {
    const HINT: &'static str = T::HINT;

    fn parse(text: &str) -> Result<Self, String> {
        if text.eq_ignore_ascii_case("off") {
            return Ok(None);
        }
        T::parse(text).map(Some).map_err(|expected| format!("{expected}, or off"))
    }

    fn show(&self) -> Vec<String> {
        self.as_ref().map_or_else(|| shown("off"), T::show)
    }
}

impl<T: Value> Value for Vec<T> {
    const HINT: &'static str = T::HINT;
    const REPEATS: bool = true;

    fn parse(text: &str) -> Result<Self, String> {
        Ok(vec![T::parse(text)?])
    }

    fn parse_all(texts: &[&str]) -> Result<Self, String> {
        texts.iter().map(|text| T::parse(text.trim())).collect()
    }

    fn show(&self) -> Vec<String> {
        self.iter().flat_map(T::show).collect()
    }
}

fn shown(value: impl Display) -> Vec<String> {
    vec![value.to_string()]
}

macro_rules! values_from_str {
    ($($kind:ty: $hint:literal, $expected:literal;)+) => {$(
        impl Value for $kind {
            const HINT: &'static str = $hint;

            fn parse(text: &str) -> Result<Self, String> {
                text.parse().map_err(|_| concat!("expected ", $expected).to_owned())
            }

            fn show(&self) -> Vec<String> {
                shown(self)
            }
        }
    )+};
}

values_from_str! {
    u8: "N", "a whole number up to 255";
    u16: "N", "a whole number up to 65535";
    u32: "N", "a whole number";
    u64: "N", "a whole number";
    usize: "N", "a whole number";
    f64: "X", "a number";
    String: "TEXT", "text";
}

/// Declares an enum whose variants are written as words, in any letter case.
macro_rules! choice {
    (
        $(#[$meta:meta])*
        pub enum $choice:ident {
            $(#[doc = $first_doc:literal])+ $first:ident = $first_word:literal,
            $($(#[doc = $doc:literal])+ $variant:ident = $word:literal,)*
        }
    ) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
        pub enum $choice {
            $(#[doc = $first_doc])+ #[serde(rename = $first_word)] $first,
            $($(#[doc = $doc])+ #[serde(rename = $word)] $variant,)*
        }

        impl std::fmt::Display for $choice {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(match self {
                    Self::$first => $first_word,
                    $(Self::$variant => $word,)*
                })
            }
        }

        impl $crate::settings::Value for $choice {
            const HINT: &'static str = concat!($first_word, $("|", $word,)*);

            fn parse(text: &str) -> Result<Self, String> {
                match text.to_ascii_lowercase().as_str() {
                    $first_word => Ok(Self::$first),
                    $($word => Ok(Self::$variant),)*
                    _ => Err(concat!("expected one of ", $first_word, $(", ", $word,)*).to_owned()),
                }
            }

            fn show(&self) -> Vec<String> {
                vec![self.to_string()]
            }
        }
    };
}
pub(crate) use choice;
