//! Interest as it crosses a link that rests on a grant. A holder hears of no subject that it has no
//! business with, and is named for no job that it may not read.

use super::directory::put_head;
use super::entry::{Topic, items};
use crate::gossip::border::Border;
use crate::gossip::state::Way;
use crate::gossip::wire::{Put, Reader};
use crate::gossip::{Filter, Grant};

/// A [`Censor`](crate::gossip::state::Censor). Other entries than these hold only counts and hashes.
pub(crate) fn censor(border: &Border, way: Way, key: &[u8], value: &[u8]) -> Vec<u8> {
    let censored = match (Topic::read(key), &border.grant) {
        (Some((_, Topic::Page { .. })), Some(grant)) => page(grant, way, Reader(value)),
        (Some((_, Topic::Call)), _) => call(border, way, Reader(value)),
        _ => return value.to_vec(),
    };
    // One byte is no page and no call, and so stands for nobody.
    censored.unwrap_or(vec![0])
}

fn page(grant: &Grant, way: Way, mut page: Reader<'_>) -> Option<Vec<u8>> {
    let (flags, import) = page.u8().zip(page.bytes())?;
    let import = import.split(|byte| *byte == b' ').filter(|it| !it.is_empty());
    let allowed = if way == Way::ToHolder { &grant.export } else { &grant.import };
    let import = Filter::new(import.map(<[u8]>::to_vec)).intersect(allowed);
    if !import.overlaps(b">") {
        return None;
    }
    let mut out = Vec::new();
    put_head(flags & 1 != 0, &import, &mut out);
    let lines = items(page, |it| Some((it.varint()?, it.bytes()?, it.bytes()?)));
    for (members, pattern, name) in lines.filter(|line| import.overlaps(line.1)) {
        out.put_varint(members);
        out.put_bytes(pattern);
        out.put_bytes(name);
    }
    Some(out)
}

/// Nobody across the link hears a subject that cannot cross it, and an empty one gets that answer.
fn call(border: &Border, way: Way, mut call: Reader<'_>) -> Option<Vec<u8>> {
    let mut out = vec![call.u8()?];
    out.put_varint(call.varint()?);
    out.put_varint(call.varint()?);
    for subject in items(call, Reader::bytes) {
        let crosses = match way {
            Way::ToHolder => border.outward.takes(subject),
            Way::FromHolder => border.may_publish(subject),
        };
        out.put_bytes(if crosses { subject } else { &[] });
    }
    Some(out)
}
