//! Reads an infohash as people paste it: by itself, or in a magnet link (BEP 9).

use percent_encoding::percent_decode_str;

use crate::dht::Id;

pub(super) fn info_hash(text: &str) -> Result<Id, String> {
    let text = text.trim();
    let parameters = text.split_once('?').map_or("", |(_, query)| query).split('&');
    let topics: Vec<String> = parameters
        .filter_map(|parameter| parameter.split_once('='))
        .filter(|(name, _)| name.split('.').next().is_some_and(|it| it.eq_ignore_ascii_case("xt")))
        .map(|(_, topic)| percent_decode_str(topic).decode_utf8_lossy().to_ascii_lowercase())
        .chain([text.to_ascii_lowercase()])
        .collect();
    let after = |prefix| topics.iter().find_map(|topic| topic.strip_prefix(prefix));
    // The DHT knows a version 2 torrent by the start of its SHA-256 (BEP 52).
    let version_2 = after("urn:btmh:1220").filter(|hash| hash.len() == 64);
    let hash = after("urn:btih:").or(version_2.and_then(|hash| hash.get(..40))).unwrap_or(text);
    let base32 = || {
        let bytes = data_encoding::BASE32.decode(hash.to_ascii_uppercase().as_bytes()).ok()?;
        Some(Id(bytes.try_into().ok()?))
    };
    let expected = "expected 40 hex digits, 32 of base32, or a magnet link that holds them";
    hash.parse().ok().or_else(base32).ok_or_else(|| expected.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    const HEX: &str = "c12fe1c06bba254a9dc9f519b335aa7c1367a88a";
    const BASE32: &str = "YEX6DQDLXISUVHOJ6UM3GNNKPQJWPKEK";

    #[test]
    fn every_spelling_of_a_link_gives_the_same_infohash() {
        let other = "7".repeat(64);
        for text in [
            format!(" {}\r\n", HEX.to_uppercase()),
            BASE32.to_lowercase(),
            format!("urn:btih:{HEX}"),
            format!("magnet:?xt=urn:btih:{BASE32}&dn=a"),
            format!("MAGNET:?dn=a&XT=urn%3Abtih%3a{HEX}"),
            format!("magnet:?dn=urn:btih:{:.40}&xt.1=urn:btih:{HEX}", other),
            format!("magnet:?xt=urn:btmh:1220{other}&xt=urn:btih:{HEX}"),
            format!("magnet:?xt=urn:btmh:1220{HEX}{:.24}", other),
        ] {
            assert_eq!(info_hash(&text).map(|id| id.to_string()).as_deref(), Ok(HEX), "{text}");
        }
        for bad in ["", "magnet:?dn=a", "magnet:?xt=urn:btih:%ff", &HEX[1..], &BASE32[8..]] {
            assert!(info_hash(bad).is_err(), "{bad}");
        }
    }
}
