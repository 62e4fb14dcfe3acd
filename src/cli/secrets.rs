//! Keeps passwords and keys out of errors that quote what the user wrote.

const MASK: &str = "***";
const KEY_PREFIXES: [&str; 2] = ["bruit1-", "bruit-node1-"];

/// A value that was refused, without a URL's login and query, or the digits of a key.
pub(super) fn conceal(value: &str) -> String {
    let lower = value.to_ascii_lowercase();
    if let Some(start) = KEY_PREFIXES.iter().find_map(|prefix| key_start(&lower, prefix)) {
        return format!("{}{MASK}", &value[..start]);
    }
    let scheme_end = value.find("://").map(|at| at + "://".len());
    let (scheme, rest) = value.split_at(scheme_end.unwrap_or(0));
    let (login, rest) = match rest.rfind('@') {
        Some(at @ 1..) => (MASK, &rest[at..]),
        _ => ("", rest),
    };
    match rest.split_once('?').filter(|_| scheme_end.is_some()) {
        Some((place, _)) => format!("{scheme}{login}{place}?{MASK}"),
        None => format!("{scheme}{login}{rest}"),
    }
}

/// Where a key's digits start, even if some are missing. A file may be called `bruit1-eu.key`.
fn key_start(text: &str, prefix: &str) -> Option<usize> {
    let mut starts = text.match_indices(prefix).map(|(at, _)| at + prefix.len());
    starts.find(|&at| text[at..].bytes().take(32).filter(u8::is_ascii_hexdigit).count() >= 28)
}

/// A whole message, with each URL and key in it concealed.
pub(super) fn scrub(message: &str) -> String {
    let scrub_word = |word: &str| {
        let lower = word.to_ascii_lowercase();
        let is_suspect = word.contains("://") || KEY_PREFIXES.iter().any(|it| lower.contains(it));
        let bare = word.trim_end_matches([':', ';', ',', '"', '\'', '`']);
        if is_suspect { conceal(bare) + &word[bare.len()..] } else { word.to_owned() }
    };
    message.split(' ').map(scrub_word).collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn logins_queries_and_keys_are_concealed_and_the_rest_is_kept() {
        let key = format!("BRUIT1-{}", "ab".repeat(31));
        for (value, shown) in [
            ("nats-route://user:p@ss w/rd@host:6222", "nats-route://***@host:6222"),
            ("token@host:4222", "***@host:4222"),
            ("wss://host/path?token=abc", "wss://host/path?***"),
            (&key, "BRUIT1-***"),
            ("bruit1-eu.key", "bruit1-eu.key"),
            ("@abstract", "@abstract"),
        ] {
            assert_eq!(conceal(value), shown);
        }
        let message = "cannot use /etc/bruit@1/a, or 'tls://u:p@h:1': no";
        assert_eq!(scrub(message), "cannot use /etc/bruit@1/a, or 'tls://***@h:1': no");
    }
}
