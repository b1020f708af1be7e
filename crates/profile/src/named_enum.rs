//! Enums whose variants have names that users see.

/// [`named_enum!`](crate::named_enum) implements it.
pub trait NamedEnum: Copy + std::str::FromStr<Err = String> + 'static {
    const NAMES: &'static [&'static str];

    fn get_name(self) -> &'static str;
}

/// Declares an enum whose variants have the names that users see.
#[macro_export]
macro_rules! named_enum {
    ($(#[$doc:meta])* $name:ident { $($(#[$variant_doc:meta])* $variant:ident = $text:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub enum $name { $($(#[$variant_doc])* $variant,)* }

        impl $name {
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            pub fn get_name(self) -> &'static str {
                match self { $(Self::$variant => $text,)* }
            }
        }

        impl $crate::NamedEnum for $name {
            const NAMES: &'static [&'static str] = &[$($text),*];

            fn get_name(self) -> &'static str {
                self.get_name()
            }
        }

        impl $crate::serde::Serialize for $name {
            fn serialize<S: $crate::serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.serialize_str(self.get_name())
            }
        }

        impl std::str::FromStr for $name {
            type Err = String;

            fn from_str(text: &str) -> Result<Self, String> {
                let found = Self::ALL.iter().find(|value| value.get_name() == text);
                found.copied().ok_or_else(|| format!("{text:?} is not one of {}", [$($text),*].join(", ")))
            }
        }
    };
}
