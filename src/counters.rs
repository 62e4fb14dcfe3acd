//! Counters as plain integers that one shard owns, each declared once with its name and help.
//! Nothing is shared on the packet path: a shard copies them out when it is asked for a report.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

/// The value of one counter when it was read. Its texts are borrowed, so reading allocates none.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Count {
    /// The metric's name, without the `bruit_` prefix and the `_total` suffix.
    pub name: Cow<'static, str>,
    /// What it counts.
    pub help: Cow<'static, str>,
    /// The label, as name and value, that tells it from others of the same name.
    pub label: Option<(Cow<'static, str>, Cow<'static, str>)>,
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
                $(counts.push(group.count(
                    stringify!($name),
                    concat!($metric, "_", stringify!($name)),
                    concat!($($doc,)+),
                    self.$name,
                ));)+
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
    /// `name` and `help` are the field's own, which apply when the group has no label.
    pub fn count(
        &self,
        field: &'static str,
        name: &'static str,
        help: &'static str,
        value: u64,
    ) -> Count {
        let (name, help) =
            if self.label.is_some() { (self.metric, self.about) } else { (name, help) };
        let label = self.label.map(|label| (label.into(), field.into()));
        Count { name: name.into(), help: help.trim().into(), label, value }
    }
}
