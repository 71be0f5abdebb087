//! The syntax of names, and of the keys and values of labels.

/// Letters and digits, with the `inner` characters also allowed between the first and the last.
fn is_word(text: &str, is_letter: fn(&char) -> bool, inner: &[char]) -> bool {
    let is_alphanumeric = |it: char| is_letter(&it) || it.is_ascii_digit();
    text.starts_with(is_alphanumeric)
        && text.ends_with(is_alphanumeric)
        && text.chars().all(|it| is_alphanumeric(it) || inner.contains(&it))
}

pub fn is_dns_label(text: &str) -> bool {
    text.len() <= 63 && is_word(text, char::is_ascii_lowercase, &['-'])
}

pub fn is_subdomain(text: &str) -> bool {
    text.len() <= 253 && text.split('.').all(|it| is_word(it, char::is_ascii_lowercase, &['-']))
}

pub fn is_path_segment(text: &str) -> bool {
    !matches!(text, "" | "." | "..") && !text.contains(['/', '%'])
}

pub fn is_label_value(text: &str) -> bool {
    text.is_empty()
        || text.len() <= 63 && is_word(text, char::is_ascii_alphabetic, &['-', '_', '.'])
}

/// A name with an optional domain, such as `example.com/name`.
pub fn is_qualified(text: &str) -> bool {
    let (domain, name) = text.split_once('/').map_or((None, text), |(it, name)| (Some(it), name));
    domain.is_none_or(is_subdomain) && !name.is_empty() && is_label_value(name)
}

/// A key in a ConfigMap or a Secret.
pub fn is_data_key(text: &str) -> bool {
    let is_allowed = |it: char| it.is_ascii_alphanumeric() || "-_.".contains(it);
    (1..=253).contains(&text.len())
        && text.chars().all(is_allowed)
        && text != "."
        && !text.starts_with("..")
}
