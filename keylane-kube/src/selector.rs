//! Label and field selectors, read from the text that a request carries. kube can only write them.

/// The field selector for the objects with this name. Some kinds allow any character in one.
pub(crate) fn name_selector(name: &str) -> String {
    let name = name.replace('\\', r"\\").replace(',', r"\,").replace('=', r"\=");
    format!("metadata.name={name}")
}

/// Terms that all have to hold.
#[derive(Default)]
pub(crate) struct Selector(Vec<Term>);

struct Term {
    key: String,
    /// `None` asks only whether the key is there.
    values: Option<Vec<String>>,
    negated: bool,
}

impl Selector {
    /// Takes terms of the forms `a=b`, `a==b`, `a!=b`, `a`, `!a`, `a in (b,c)` and `a notin (b,c)`.
    /// `None` for any other, and for escapes.
    pub fn parse(text: &str) -> Option<Self> {
        let mut in_set = false;
        let ends_term = |letter| {
            in_set = letter == '(' || in_set && letter != ')';
            letter == ',' && !in_set
        };
        let terms = text.split(ends_term).filter(|term| !term.trim().is_empty());
        terms.map(Term::parse).collect::<Option<_>>().map(Self)
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|term| &*term.key)
    }

    /// The one value that a term allows `key`.
    #[cfg(feature = "testing")]
    pub fn only_value(&self, key: &str) -> Option<&str> {
        self.0.iter().find_map(|term| match term.values.as_deref() {
            Some([value]) if term.key == key && !term.negated => Some(&**value),
            _ => None,
        })
    }

    pub fn matches<'a>(&self, value_of: impl Fn(&str) -> Option<&'a str>) -> bool {
        self.0.iter().all(|Term { key, values, negated }| {
            let is_listed =
                |value| values.as_ref().is_none_or(|all| all.iter().any(|it| it == value));
            value_of(key).is_some_and(is_listed) != *negated
        })
    }
}

impl Term {
    fn parse(text: &str) -> Option<Self> {
        if text.contains(['\\', '<', '>']) {
            return None;
        }
        let (key, values, negated) = if let Some((head, set)) = text.split_once('(') {
            let (key, operator) = head.trim().rsplit_once(' ')?;
            let negated = ["in", "notin"].iter().position(|it| *it == operator)? == 1;
            (key, Some(set.trim().strip_suffix(')')?), negated)
        } else if let Some((key, value)) = text.split_once('=') {
            (key, Some(value.trim_start_matches('=')), key.contains('!'))
        } else {
            (text, None, text.contains('!'))
        };
        Some(Self {
            key: key.trim_matches(['!', ' ']).to_owned(),
            values: values.map(|all| all.split(',').map(|it| it.trim().to_owned()).collect()),
            negated,
        })
    }
}
