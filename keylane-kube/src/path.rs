//! The parts of a request's path.

/// For example `/apis/apps/v1/namespaces/shop/deployments/web/status`.
pub(crate) struct ResourcePath<'a> {
    /// Empty for the core kinds.
    pub group: &'a str,
    pub namespace: Option<&'a str>,
    pub plural: &'a str,
    pub name: Option<&'a str>,
    pub subresource: Option<&'a str>,
}

impl<'a> ResourcePath<'a> {
    /// `None` if `path` names no collection, object or subresource.
    pub fn parse(path: &'a str) -> Option<Self> {
        let segments: Vec<_> = path.split('/').skip(1).collect();
        let (group, rest) = match segments[..] {
            ["api", _version, ref rest @ ..] => ("", rest),
            ["apis", group, _version, ref rest @ ..] => (group, rest),
            _ => return None,
        };
        let (namespace, rest) = match *rest {
            ["namespaces", name, ref rest @ ..]
                if !matches!(rest, [] | ["status" | "finalize"]) =>
            {
                (Some(name), rest)
            }
            _ => (None, rest),
        };
        let (plural, name, subresource) =
            (rest.first()?, rest.get(1).copied(), rest.get(2).copied());
        (rest.len() <= 3).then_some(Self { group, namespace, plural, name, subresource })
    }
}
