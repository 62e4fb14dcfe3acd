//! Counters as plain integers that one shard owns, each declared once with its name and help.
//! Nothing is shared on the packet path: a shard copies them out when it is asked for a report.

use serde::{Deserialize, Serialize};

/// The value of one counter when it was read.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Count {
    /// The metric's name, without the `bruit_` prefix and the `_total` suffix.
    pub name: String,
    /// What it counts.
    pub help: String,
    /// The label, as name and value, that tells it from others of the same name.
    pub label: Option<(String, String)>,
    /// The count since the node started.
    pub value: u64,
}

/// A group of counters.
pub trait Counters {
    /// Appends each counter's value to `counts`.
    fn read_into(&self, counts: &mut Vec<Count>);
}

/// Declares a struct of `u64` counters.
///
/// - `pub struct Traffic as "link" { .. }` makes a metric of each field: `link_<field>`.
/// - `pub struct Drops as "link_drops" by "reason" { .. }` makes one metric, with the field's name
///   as the label's value and the struct's doc comment as its help.
macro_rules! counters {
    (
        $(#[doc = $about:literal])+
        pub struct $group:ident as $metric:literal $(by $label:literal)? {
            $($(#[doc = $doc:literal])+ $name:ident,)+
        }
    ) => {
        $(#[doc = $about])+
        #[derive(Clone, Debug, Default, PartialEq, Eq)]
        pub struct $group {
            $($(#[doc = $doc])+ pub $name: u64,)+
        }

        impl $crate::counters::Counters for $group {
            fn read_into(&self, counts: &mut Vec<$crate::counters::Count>) {
                let labels: &[&str] = &[$($label)?];
                let group = $crate::counters::Group {
                    metric: $metric,
                    about: concat!($($about,)+),
                    label: labels.first().copied(),
                };
                $(counts.push(group.count(stringify!($name), concat!($($doc,)+), self.$name));)+
            }
        }
    };
}
pub(crate) use counters;

pub(crate) struct Group {
    pub metric: &'static str,
    pub about: &'static str,
    pub label: Option<&'static str>,
}

impl Group {
    pub fn count(&self, field: &str, help: &str, value: u64) -> Count {
        let (name, help) = match self.label {
            Some(_) => (self.metric.to_owned(), self.about),
            None => (format!("{}_{field}", self.metric), help),
        };
        let label = self.label.map(|label| (label.to_owned(), field.to_owned()));
        Count { name, help: help.trim().to_owned(), label, value }
    }
}
