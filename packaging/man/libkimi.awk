# kimi.h, escaped: each declaration, followed by the comment that stands above it.

function end_entry() {
    if (declarations && comment)
        print ".RS 4\n" comment ".RE"
    else if (comment)
        printf ".PP\n%s", comment
    comment = declarations = ""
}

NR == 1 || /^#|^extern "C"|^}$/ { next }
/^\/\* [A-Z][a-z]+( \*\/)?$/ {
    end_entry()
    print ".SS " $2
    next
}
/^\/\*|^ \*/ {
    if (declarations)
        end_entry()
    sub(/^.\* */, "")
    sub(/ \*\/$/, "")
    # The opening comment is a list of topics.
    if (match($0, /^[A-Za-z]+  +/))
        $0 = ".TP 10\n.B " $1 "\n" substr($0, RLENGTH + 1)
    if (NF)
        comment = comment $0 "\n"
    next
}
!NF { end_entry(); next }
{
    print(declarations ? ".br" : ".PP")
    print "\\fB" $0 "\\fR"
    declarations = 1
}
