//! Removal of credentials from URLs.
//!
//! Only the scheme, host, port and path of a URL are retained. The user info and the fragment are dropped, and the
//! query is replaced by a digest, so that URLs with different queries remain distinct. No URL parser is involved,
//! because the text that a parser rejects must be redacted too. Redacting twice equals redacting once.

use xxhash_rust::xxh3::xxh3_64;

const SCHEME_SEPARATOR: &str = "://";
const DIGEST_PREFIX: &str = "redacted-";
const DIGEST_DIGIT_COUNT: usize = 12;

/// Returns whether `text` is meant as a URL, even a malformed one such as `https:/host/a.map`.
pub fn is_url(text: &str) -> bool {
    text.contains(SCHEME_SEPARATOR) || split_mistyped_scheme(text).is_some()
}

/// Returns `url` without user info and fragment, and with `?redacted-DIGEST` in place of its query.
///
/// All of `url` is one URL, even if it contains spaces. Text that is not a URL is returned unchanged.
pub fn redact_url(url: &str) -> String {
    let mut output = String::with_capacity(url.len());
    let mut split = split_mistyped_scheme(url).or_else(|| split_scheme(url));
    let mut remainder = url;
    while let Some((scheme, address)) = split {
        output += scheme;
        remainder = redact_address(address, &mut output);
        split = split_scheme(remainder);
    }
    output + remainder
}

/// Applies [`redact_url`] to each URL in free `text`, such as an error message or a manifest cell.
pub fn redact_text(text: &str) -> String {
    let mut output = String::with_capacity(text.len());
    let mut remainder = text;
    while let Some((prefix, address)) = split_scheme(remainder) {
        let (address, suffix) = address.split_at(find_address_end(address));
        output += &prefix[..prefix.len() - SCHEME_SEPARATOR.len()];
        output += &redact_url(&format!("{SCHEME_SEPARATOR}{address}"));
        remainder = suffix;
    }
    output + remainder
}

/// Returns whether two redacted names are equal, or are URLs that differ only in their queries, as after the rotation
/// of a token.
pub fn is_same_location(a: &str, b: &str) -> bool {
    a == b || (is_url(a) && a.split('?').next() == b.split('?').next())
}

/// Returns whether `url` is an output of [`redact_url`] that lost a part which is needed to fetch it.
pub fn is_redacted(url: &str) -> bool {
    ["?", SCHEME_SEPARATOR].iter().any(|start| url.split_once(start).is_some_and(|(_, rest)| starts_with_digest(rest)))
}

/// Splits `text` after its first `://`.
fn split_scheme(text: &str) -> Option<(&str, &str)> {
    Some(text.split_at(text.find(SCHEME_SEPARATOR)? + SCHEME_SEPARATOR.len()))
}

/// Splits `text` after a leading web scheme and its separator, which may be mistyped: `https:/`, `https//`, `ftp:\\`.
fn split_mistyped_scheme(text: &str) -> Option<(&str, &str)> {
    let (scheme, rest) = text.split_at(text.find([':', '/'])?);
    let address = rest.trim_start_matches([':', '/', '\\']);
    let is_web_scheme = ["http", "https", "ftp"].iter().any(|name| scheme.eq_ignore_ascii_case(name));
    (is_web_scheme && rest.len() - address.len() >= 2).then(|| text.split_at(text.len() - address.len()))
}

/// Appends the redacted form of `address`, the text after a scheme, to `output`. Returns the unprocessed remainder,
/// which is not empty if another URL follows, as in a comma-separated list.
fn redact_address<'a>(address: &'a str, output: &mut String) -> &'a str {
    let segment = &address[..address.find(SCHEME_SEPARATOR).unwrap_or(address.len())];
    let (locator, parameters) = address.split_at(segment.find(['?', '#']).unwrap_or(segment.len()));
    let is_final = parameters.starts_with(['?', '#']) && !is_digest_query(&segment[locator.len()..]);
    let authority = locator.split('/').next().unwrap_or_default();
    let host_start = authority.rfind('@').map_or(0, |index| index + 1);
    // A password may contain an unescaped `/`, `?` or `#`, so with a later `@` the start of the host is unknown.
    let after_authority = if is_final { &address[authority.len()..] } else { &locator[authority.len()..] };
    if authority.contains([':', '@']) && after_authority.contains('@') {
        *output += &format_digest(&address[host_start..]);
        return "";
    }
    *output += &locator[host_start..];
    if !is_final {
        return parameters;
    }
    let query = parameters.split('#').next().unwrap_or_default().trim_start_matches('?');
    if !query.is_empty() {
        output.push('?');
        *output += &format_digest(query);
    }
    ""
}

/// Returns the length of the URL whose text after the scheme starts `address`.
///
/// A URL ends at white space, unless a later word on the line looks like its query or the end of its user info.
fn find_address_end(address: &str) -> usize {
    let mut words = address.split_inclusive(char::is_whitespace);
    let mut word = words.next().unwrap_or_default();
    let has_open_password =
        !word.contains(['/', '@']) && word.split_once(':').is_some_and(|(_, port)| !port.starts_with(char::is_numeric));
    let (mut offset, mut end) = (word.len(), word.trim_end().len());
    while !word.ends_with('\n')
        && let Some(next_word) = words.next()
    {
        word = next_word;
        let own_text = word.split(SCHEME_SEPARATOR).next().unwrap_or_default();
        let has_parameter = own_text.find(['?', '#', '&']).is_some_and(|index| own_text[index..].contains('='));
        if has_parameter || has_open_password && own_text.contains('@') {
            end = offset + word.trim_end().len();
        } else if own_text.len() < word.len() {
            break;
        }
        offset += word.len();
    }
    address[..end].trim_end_matches([':', ',', ';', '.', ')', '>', '"', '\'', '`']).len()
}

fn format_digest(text: &str) -> String {
    format!("{DIGEST_PREFIX}{:0DIGEST_DIGIT_COUNT$x}", xxh3_64(text.as_bytes()) >> (64 - 4 * DIGEST_DIGIT_COUNT))
}

fn starts_with_digest(text: &str) -> bool {
    let digits = text.strip_prefix(DIGEST_PREFIX).and_then(|rest| rest.get(..DIGEST_DIGIT_COUNT));
    digits.is_some_and(|digits| digits.bytes().all(|byte| byte.is_ascii_hexdigit()))
}

/// Returns whether `parameters` is a redacted query, which may be followed by the suffix of an id.
fn is_digest_query(parameters: &str) -> bool {
    parameters.strip_prefix('?').is_some_and(|query| starts_with_digest(query) && !query.contains(['=', '&', '#', '?']))
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn redact_url_retains_scheme_host_port_and_path() {
        for (url, expected) in [
            ("https://me:secret@127.0.0.1:8443/a.map#access_token=secret", "https://127.0.0.1:8443/a.map"),
            ("ftp://secret@example.org/a b.map?", "ftp://example.org/a b.map"),
            ("https:/me:secret@example.org/a.map", "https:/example.org/a.map"),
            ("https://example.org/a@b.map", "https://example.org/a@b.map"),
            ("file:///data/a.map", "file:///data/a.map"),
            ("maps/what?.mrc", "maps/what?.mrc"),
        ] {
            assert_eq!(redact_url(url), expected);
            assert!(!is_redacted(expected), "{expected}");
        }
    }

    #[test]
    fn query_digest_is_stable_and_distinguishes_queries() {
        let expected = format!("https://example.org/a.map?redacted-{:012x}", xxh3_64(b"token=1") >> 16);
        assert_eq!(redact_url("https://me:secret@example.org/a.map?token=1#x"), expected);
        assert_ne!(redact_url("https://example.org/a.map?token=2"), expected);
        assert!(is_redacted(&expected));
        assert_eq!(redact_text(&format!("{expected}_1abc")), format!("{expected}_1abc"));
    }

    #[test]
    fn redact_text_retains_surrounding_text() {
        let text = "failed (see <ftp://me:secret@a.org/x>): http://b.org/y,s3://k:secret@c/z: 404. Mail me@a.org?";
        assert_eq!(redact_text(text), "failed (see <ftp://a.org/x>): http://b.org/y,s3://c/z: 404. Mail me@a.org?");
    }

    #[test]
    fn no_secret_survives_in_generated_urls() {
        let mut rng = StdRng::seed_from_u64(1);
        let schemes = ["https://", "ftp://", "s3://", "HTTP://"];
        let user_infos = ["", "SECRET@", "me:SECRET@", "me:SECRET/SECRET@", "me:1#SECRET@", "me:SECRET?SECRET@"];
        let unusual_user_infos = ["me:SECRET@SECRET/SECRET@", "me:SECRET SECRET@", "a@b.org:SECRET@"];
        let user_infos = [&user_infos[..], &unusual_user_infos].concat();
        let hosts = ["example.org", "127.0.0.1:80", "[::1]", "é:x", ""];
        let paths = ["", "/a.map", "/a@b.map", "/my map.mrc", "/a,https://me:SECRET@b/c"];
        let queries = ["", "?SECRET", "?key=SECRET&jwt=SECRET", "?u=http://b/c&pwd=SECRET", "?e=a@SECRET&k=SECRET"];
        let fragments = ["", "#access_token=SECRET"];
        for _ in 0..5000 {
            let parts: [&[&str]; 6] = [&schemes, &user_infos, &hosts, &paths, &queries, &fragments];
            let url: String = parts.iter().map(|choices| *choices.choose(&mut rng).unwrap()).collect();
            let redacted = redact_url(&url);
            assert!(!redacted.contains("SECRET"), "{url} gives {redacted}");
            assert_eq!(redact_url(&redacted), redacted, "{url}");
            // In free text, a word without `=` after a space is not recognisable as a query.
            if !url.contains("map.mrc?SECRET") {
                let redacted = redact_text(&format!("failed to fetch {url}: status 404"));
                assert!(!redacted.contains("SECRET") && redacted.ends_with(": status 404"), "{url} gives {redacted}");
            }
        }
    }
}
