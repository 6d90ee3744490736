"""Completion for bash, zsh and fish, from a program's --help."""

import re
import shlex

from help_page import Item, Page

# Needs no bash-completion, but hands a launched program's words to it where it is loaded.
# $kind is what the next word may be; $rest is the same for words that belong to no flag.
BASH = r"""# Completion for @NAME@, generated from its --help.
_@NAME@_complete() {
    local current=${COMP_WORDS[COMP_CWORD]} kind="" sticky="" words="" rest=@REST@ ended="" i
    for ((i = 1; i < COMP_CWORD; i++)); do
        # bash makes words of each = and :, and what follows one is more of a value.
        case ${COMP_WORDS[i]} in
        =) kind=${kind:-nothing} && continue ;;
        *:) kind=nothing && continue ;;
        esac
        case $ended${COMP_WORDS[i]} in
@FLAGS@
        --) ended=x kind="" sticky="" ;;
        -*) kind="" sticky="" ;;
        *)
            if [[ $kind ]]; then
                kind=$sticky
            elif [[ $rest == program ]]; then
                if declare -F _command_offset >/dev/null; then
                    _command_offset "$i"
                    return
                fi
                rest=files ended=x
            elif [[ $rest == commands ]]; then
                case ${COMP_WORDS[i]} in
@COMMANDS@
                *) rest=nothing ;;
                esac
            fi
            ;;
        esac
    done

    [[ $current != = ]] || current=""
    if [[ ! $ended && ($current == -* || $kind$rest$current == nothing) ]]; then
        kind=words words=@ALL@
    fi
    COMPREPLY=()
    case ${kind:-$rest} in
    commands) mapfile -t COMPREPLY < <(compgen -W @VERBS@ -- "$current") ;;
    words) mapfile -t COMPREPLY < <(compgen -W "$words" -- "$current") ;;
    files) compopt -o default ;;
    folders) compopt -o dirnames ;;
    program)
        compopt -o filenames
        mapfile -t COMPREPLY < <(compgen -c -- "$current")
        ;;
    esac
    return 0
}
complete -F _@NAME@_complete @NAME@
"""


def bash(page: Page) -> str:
    def flag_case(flag: Item) -> str:
        sticky = flag.takes if flag.repeats else '""'
        words = f" words={shlex.quote(' '.join(flag.choices))}" if flag.choices else ""
        return f"        {flag.name}) kind={flag.takes} sticky={sticky}{words} ;;"

    fields = {
        "NAME": page.name,
        "REST": "program" if page.runs_a_program else "commands" if page.commands else "nothing",
        "FLAGS": "\n".join(flag_case(flag) for flag in page.flags if flag.value),
        "COMMANDS": "\n".join(
            f"                {verb.name}) rest={verb.takes} ;;"
            for verb in page.commands
            if verb.value
        ),
        "ALL": shlex.quote(" ".join(flag.name for flag in page.flags)),
        "VERBS": shlex.quote(" ".join(verb.name for verb in page.commands)),
    }
    return re.sub(r"@([A-Z]+)@", lambda field: fields[field[1]], BASH)


def zsh(page: Page) -> str:
    def escape(text: str) -> str:
        return re.sub(r"[][:\\]", r"\\\g<0>", text)

    def action(item: Item) -> str:
        words = f"({' '.join(item.choices)})"
        return {"words": words, "files": "_files", "folders": "_files -/"}.get(item.takes, " ")

    specs = [
        f"{flag.name}=[{escape(flag.text)}]:{escape(flag.value)}:{action(flag)}"
        if flag.value
        else f"{flag.name}[{escape(flag.text)}]"
        for flag in page.flags
    ]
    if page.commands:
        verbs = " ".join(rf"{verb.name}\:{shlex.quote(verb.text)}" for verb in page.commands)
        specs += [f"1:command:(({verbs}))", "*:file:_files"]
    if page.runs_a_program:
        specs += ["(-)1:program:_command_names -e", "*::arguments:_normal"]
    lines = ["_arguments -S", *map(shlex.quote, specs)]
    return f"#compdef {page.name}\n# Generated from its --help.\n" + " \\\n    ".join(lines) + "\n"


def fish(page: Page) -> str:
    def quote(text: str) -> str:
        return "'" + re.sub(r"['\\]", r"\\\g<0>", text) + "'"

    def value(item: Item) -> str:
        return {
            "words": f" -x -a {quote(' '.join(item.choices))}",
            "files": " -r -F",
            "folders": " -x -a '(__fish_complete_directories)'",
            "nothing": " -x",
        }.get(item.takes, "")

    rules = ["-f"]
    rules += [f"-l {flag.name[2:]}{value(flag)} -d {quote(flag.text)}" for flag in page.flags]
    seen = "__fish_seen_subcommand_from"
    verbs = " ".join(verb.name for verb in page.commands)
    for verb in page.commands:
        rules += [f"-n 'not {seen} {verbs}' -a {verb.name} -d {quote(verb.text)}"]
        rules += [f"-n '{seen} {verb.name}' -F"] if verb.takes == "files" else []
    if page.runs_a_program:
        valued = " ".join(flag.name for flag in page.flags if flag.value)
        rules += [f"-a '(__fish_complete_subcommand -- {valued})'"]
    lines = [f"complete -c {page.name} {rule}\n" for rule in rules]
    return f"# Completion for {page.name}, generated from its --help.\n" + "".join(lines)
