//! Command lines as profiles store them: quoted for a shell, and with credentials masked.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::LazyLock;

use regex_lite::{Captures, Regex};

const MASK: &str = "REDACTED";

/// How many levels of `sh -c '...'` are parsed.
const MAX_NESTING: usize = 8;

/// A name that ends in one of these holds a credential, also without a separator, as in `PGPASSWORD`.
const SECRET_SUFFIXES: &str = "password passwd passphrase secret apikey accesskey secretkey privatekey authtoken \
                               accesstoken apitoken credential credentials authorization";

/// After one of these, `key` is a credential, and not a sort key.
const KEY_QUALIFIERS: &str = "api access secret private license licence auth account encryption signing session master";

/// After one of these, `token` belongs to a parser or a language model.
const TOKEN_QUALIFIERS: &str =
    "max min num n per new eos bos pad unk sep cls mask stop start end first last next special";

/// An option that starts with one of these is a switch, as `--no-password` is.
const SWITCH_PREFIXES: &str = "no ask prompt use with without skip enable disable require show";

/// Shorter values of other names that end in `key` are treated as identifiers.
const MIN_KEY_CHARS: usize = 20;

pub fn quote_shell_word(word: &str) -> String {
    let is_plain = !word.is_empty() && word.chars().all(|char| char.is_alphanumeric() || "_-+=.,/:@%".contains(char));
    if is_plain { word.to_owned() } else { format!("'{}'", word.replace('\'', r"'\''")) }
}

/// Masks the credentials in a shell command. Words without any keep their spelling.
pub fn mask_credentials(command: &str) -> String {
    mask_script(command, 0)
}

fn mask_script(script: &str, depth: usize) -> String {
    let mut output = String::new();
    let mut copied_bytes = 0;
    let mut previous_word = String::new();
    for (range, word) in split_words(script) {
        let is_same_command = script[copied_bytes..range.start].chars().all(|char| " \t".contains(char));
        let masked = mask_word(&word, if is_same_command { &previous_word } else { "" }, depth);
        output += &script[copied_bytes..range.start];
        output += &if masked == word { Cow::from(&script[range.clone()]) } else { quote_shell_word(&masked).into() };
        copied_bytes = range.end;
        previous_word = word;
    }
    output + &script[copied_bytes..]
}

fn mask_word(word: &str, previous_word: &str, depth: usize) -> String {
    static ASSIGNMENT: LazyLock<Regex> = LazyLock::new(|| compile_regex(r"(?s)^([\w.+-]+)(=|: +)(.+)$"));
    let is_after_option = previous_word.starts_with('-') && !previous_word.contains('=') && !word.starts_with("--");
    if is_after_option && !is_switch(previous_word) && is_credential(previous_word, word) {
        return MASK.to_owned();
    }
    // Most words need no regular expression, and compiling them would delay every short run.
    if !word.contains(|char: char| char == ':' || char == '=' || char.is_whitespace()) {
        return word.to_owned();
    }
    if let Some(masked) = mask_login(previous_word, word) {
        return masked;
    }
    if let Some((_, [name, separator, value])) = ASSIGNMENT.captures(word).map(|captures| captures.extract()) {
        if is_credential(name, value) {
            return format!("{name}{separator}{MASK}");
        }
        // As in `--env=API_KEY=x` and `--header=Authorization: x`.
        if name.starts_with('-') && depth < MAX_NESTING {
            return format!("{name}{separator}{}", mask_word(value, name, depth + 1));
        }
    }
    let is_script = word.contains(char::is_whitespace) && depth < MAX_NESTING;
    mask_embedded(&if is_script { mask_script(word, depth + 1) } else { word.to_owned() })
}

/// curl's `-u user:password`, but not Docker's `-u 1000:1000`.
fn mask_login(option: &str, value: &str) -> Option<String> {
    let (user, password) = value.split_once(':').filter(|_| ["-u", "--user", "--proxy-user"].contains(&option))?;
    let is_id = user.parse::<u32>().is_ok() || password.is_empty() || password.starts_with("//");
    (!is_id).then(|| format!("{user}:{MASK}"))
}

/// Masks passwords in URLs, and the values in query strings, connection strings, lists and JSON.
fn mask_embedded(text: &str) -> String {
    static URL_PASSWORD: LazyLock<Regex> = LazyLock::new(|| compile_regex(r"(://[^\s:/@]*:)[^\s/]+@"));
    static PARAMETER: LazyLock<Regex> = LazyLock::new(|| compile_regex(r#"([?&;,:(]([\w.-]+)=)([^\s&;,'"]+)"#));
    static QUOTED: LazyLock<Regex> =
        LazyLock::new(|| compile_regex(r#"(([\w.-]+)["']? *[:=] *["'])((?:[^"'\\]|\\.)+)"#));
    let mask_value = |captures: &Captures| {
        let (original, [prefix, name, value]) = captures.extract();
        if is_credential(name, value) { format!("{prefix}{MASK}") } else { original.to_owned() }
    };
    let text = URL_PASSWORD.replace_all(text, format!("${{1}}{MASK}@"));
    QUOTED.replace_all(&PARAMETER.replace_all(&text, mask_value), mask_value).into_owned()
}

fn compile_regex(pattern: &str) -> Regex {
    Regex::new(pattern).expect("the pattern is a valid constant")
}

fn is_listed(list: &str, word: &str) -> bool {
    list.split(' ').any(|item| item == word)
}

fn is_switch(option: &str) -> bool {
    split_name(option).first().is_some_and(|first| is_listed(SWITCH_PREFIXES, first))
}

fn is_credential(name: &str, value: &str) -> bool {
    let parts = split_name(name);
    let mut reversed = parts.iter().rev().map(String::as_str);
    let last = reversed.next().unwrap_or_default();
    let qualifier = reversed.next().unwrap_or_default();
    let is_setting = value.parse::<u8>().is_ok() || is_listed("true false yes no on off none", &value.to_lowercase());
    match last {
        _ if value.is_empty() => false,
        "token" => !is_listed(TOKEN_QUALIFIERS, qualifier),
        "key" => is_listed(KEY_QUALIFIERS, qualifier) || value.len() >= MIN_KEY_CHARS && !value.contains(['/', '.']),
        "pass" | "pw" | "auth" => !is_setting,
        "pwd" => !value.starts_with('/'),
        _ => SECRET_SUFFIXES.split(' ').any(|suffix| last.ends_with(suffix)),
    }
}

/// The lowercase parts of `--db-password`, `DB_PASSWORD` or `dbPassword2`.
fn split_name(name: &str) -> Vec<String> {
    let mut separated = String::new();
    let mut is_after_lowercase = false;
    for char in name.chars() {
        separated.extend((is_after_lowercase && char.is_uppercase()).then_some(' '));
        separated.push(if char.is_alphabetic() { char.to_ascii_lowercase() } else { ' ' });
        is_after_lowercase = char.is_lowercase();
    }
    separated.split_whitespace().map(str::to_owned).collect()
}

/// Each word's byte range in `script`, and its value without quotes. An unterminated quote extends to the end.
pub fn split_words(script: &str) -> Vec<(Range<usize>, String)> {
    let mut words = Vec::<(Range<usize>, String)>::new();
    let mut chars = script.char_indices();
    let mut quote = None;
    while let Some((start, char)) = chars.next() {
        let literal = match (quote, char) {
            (None, _) if char.is_whitespace() || ";&|<>()`".contains(char) => continue,
            (None, '\'' | '"') => quote.replace(char),
            (Some(open), _) if char == open => quote.take().and(None),
            (None | Some('"'), '\\') => chars.next().map(|(_, escaped)| escaped),
            _ => Some(char),
        };
        match words.last_mut().filter(|(range, _)| range.end == start) {
            Some((range, word)) => {
                range.end = chars.offset();
                word.extend(literal);
            }
            None => words.push((start..chars.offset(), literal.into_iter().collect())),
        }
    }
    words
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn credentials_are_masked_at_any_nesting_depth() {
        for template in [
            "app --password={} input",
            "app --password {} -n 4",
            "app -token {}",
            "app --hf_token={}",
            "env API_KEY={} PGPASSWORD={} MYSQL_PWD={} AWS_SECRET_ACCESS_KEY={} app",
            "java -Djavax.net.ssl.keyStorePassword={}",
            "docker run --env=GITHUB_TOKEN={} -e DB_PASS={}",
            "app postgres://alice:{}@db:5432/x --url=redis://:{}@cache",
            "curl -u alice:{} -H 'Authorization: {}' 'https://host/a?page=2&access_token={}&x=1'",
            "app 'Server=db;User=alice;Password={};Pooling=true'",
            "app '{\"user\": \"alice\", \"password\": \"{}\"}'",
            "srun --export=ALL,WANDB_API_KEY={} app",
            "cd a && app --secret {}; echo done",
        ] {
            let mut command = template.replace("{}", "hunter@2");
            let mut expected = template.replace("{}", MASK);
            for _ in 0..3 {
                assert_eq!(mask_credentials(&command), expected);
                assert_eq!(mask_credentials(&expected), expected);
                command = format!("sh -c {}", quote_shell_word(&command));
                expected = format!("sh -c {}", quote_shell_word(&expected));
            }
        }
        assert_eq!(
            mask_credentials("app --password 'a b;c' \"--token=d e\" f"),
            "app --password REDACTED --token=REDACTED f"
        );
    }

    #[test]
    fn ordinary_arguments_are_unchanged() {
        for command in [
            "app --tokens 512 --passes=3 --max-token 7 --eos-token=2 --tokenizer bpe --bypass cache",
            "ffmpeg -pass 1 --key=2 --sort-key name --keys a,b --author me --auth=none",
            "psql --no-password db --password-file secret.txt --password --verbose",
            "env PWD=/home/a OLDPWD=/ app https://host:8080/a@b git@host:a.git ssh://git@host/a",
            "docker run -u 1000:1000 image password token",
            "sh -c 'app --token; echo \"it'\\''s done\"'",
        ] {
            assert_eq!(mask_credentials(command), command);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(3), failure_persistence: None, ..ProptestConfig::default() })]
        #[test]
        fn text_without_credentials_is_unchanged(text in "[a-cé=:;'\"\\\\ \n-]{0,60}") {
            prop_assert_eq!(mask_credentials(&text), text);
        }
    }
}
