//! The targets of statements in each language. `@` marks the call's column.

use super::*;

fn describe_target(source: &str, escape: Escape, language: Language) -> String {
    let before = source.split('@').next().unwrap();
    let column = before.rsplit('\n').next().unwrap().len() as u32 + 1;
    let source = source.replace('@', "");
    let lines: Vec<_> = source.lines().collect();
    let statement = Statement::new(&lines, 1, (before.matches('\n').count() as u32 + 1, Some(column)), language);
    match statement.find_target(escape) {
        None => "none".to_owned(),
        Some(Target::Path(path, is_address)) => {
            format!("{}{}", if is_address { "&" } else { "" }, path.format(language))
        }
        Some(Target::List(paths)) => Vec::from_iter(paths.iter().map(|path| path.format(language))).join(" "),
        Some(Target::Initialized(name)) => format!("{name}()"),
        Some(Target::Result(member)) => format!("result {}", member.as_ref().and_then(Step::get_name).unwrap_or("")),
    }
}

#[test]
fn c_and_cpp_statements_name_their_targets() {
    for (source, escape, expected) in [
        ("int n = 4; double *u = @calloc(n, 8), *v = malloc(n);", Escape::Unknown, "u"),
        ("double *u = calloc(n, 8), *w = u, *v = (double *)@malloc(n);", Escape::Unknown, "v"),
        ("grid->rho = new double[n@];", Escape::Unknown, "grid->rho"),
        ("for (int i = 0; i < 4; i++) rows[i] = n == 0 ? 0 : @calloc(n, 8);", Escape::Unknown, "rows[]"),
        ("if ((u = @malloc(n)) == NULL) abort();", Escape::Unknown, "u"),
        ("double (*cells)[n] = @malloc(n); // v = 1", Escape::Unknown, "cells"),
        ("*out =\n  /* a = b */ check(\"x = \", @malloc(n));", Escape::Unknown, "out[]"),
        ("if (@posix_memalign((void **)&g.rho, 64, n)) abort();", Escape::Unknown, "&g.rho"),
        ("return (char *)@malloc(n);", Escape::Unknown, "result "),
        ("auto m = make<int, Pair<a, b>>@(n);", Escape::Result, "m"),
        ("mesh.x.resize@(n);", Escape::Unknown, "&mesh.x"),
        ("std::vector<std::pair<int, int>> a(n), b(n@);", Escape::Unknown, "b()"),
        ("Grid(int n) : @rho(n), u(n) {}", Escape::Unknown, "rho()"),
        ("grid->@setup(n);", Escape::Receiver, "grid"),
        ("status = @create(n, &field);", Escape::Parameter(1), "&field"),
        ("@create(n, a + 1);", Escape::Parameter(1), "none"),
        ("@create(n);", Escape::Result, "none"),
    ] {
        assert_eq!(describe_target(source, escape, Language::C), expected, "{source}");
    }
}

#[test]
fn rust_statements_name_their_targets() {
    for (source, expected) in [
        ("let mut a: Vec<f64> = @vec![0.0; n];", "a"),
        ("let b = vec![@Vec::<u8>::new(); n];", "b"),
        ("let c = (0..n).map(|i| i * 2).@collect();", "c"),
        ("self.rows.@push(1);", "&self.rows"),
        ("Grid { rho: vec![0.0; n], flux: @vec![1.0; n] }", "result flux"),
        ("let (a, b) = (@vec![1], vec![2]);", "none"),
    ] {
        assert_eq!(describe_target(source, Escape::Unknown, Language::Rust), expected, "{source}");
    }
}

#[test]
fn fortran_statements_name_their_targets() {
    for (source, escape, expected) in [
        ("@if (.not. allocated(a)) ALLOCATE (A(n, 0:m), s%b(n), stat=error)", Escape::Unknown, "a s%b"),
        ("@deallocate(a); allocate(real(8) :: b(n), source=c(1))", Escape::Unknown, "b"),
        (
            "allocate(a(n))\nallocate(u(n), & ! first\n  @& cell(i)%v(n))\nallocate(w(n))",
            Escape::Unknown,
            "u cell(:)%v",
        ),
        ("@a = matmul(b, c)", Escape::Unknown, "none"),
        ("@call setup(n, mesh)", Escape::Parameter(1), "mesh"),
        ("@call mesh%setup(n)", Escape::Parameter(0), "mesh"),
    ] {
        assert_eq!(describe_target(source, escape, Language::Fortran), expected, "{source}");
    }
}

#[test]
fn a_return_is_found_only_in_the_same_function() {
    let lines = ["  p = malloc(n);", "  if (!q) return 0;", "  return (char *)p;", "}", "int f() { return q; }"];
    assert_eq!(["p", "q"].map(|name| is_returned(&lines, name, Language::C)), [true, false]);
}

proptest::proptest! {
    #[test]
    fn arbitrary_text_does_not_panic(
        tokens in proptest::collection::vec(proptest::sample::select(&[
            "a", "(", ")", "[", "]", "{", "}", ",", ";", "=", ".", "%", "*", "&", "<", ">", "\"", "'", "é", "\n", "let ",
            "call ", "allocate", "resize", "return ", "/*", "::",
        ][..]), 0..24),
        position in 0..24_usize,
    ) {
        let (before, after) = tokens.split_at(position.min(tokens.len()));
        let source = format!("{}@{}", before.concat(), after.concat());
        for language in [Language::C, Language::Fortran, Language::Rust] {
            for escape in [Escape::Result, Escape::Receiver, Escape::Parameter(0), Escape::Parameter(1), Escape::Unknown] {
                describe_target(&source, escape, language);
            }
        }
    }
}
