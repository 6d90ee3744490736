#include "proto/base/text.h"
#include "proto/base/util.h"
#include "tests/unit/testing.h"

static void assert_cleaned(const char *text, const char *expected)
{
    char copy[64];
    snprintf(copy, sizeof copy, "%s", text);
    text_clean(copy);
    assert_string_equal(copy, expected);
}

static void characters_of_every_size_stay(void **state UNUSED)
{
    const char *text = "a \"\\~\u00A0\u00E9\u07FF\u0800\u754C\U00010000\U0010FFFF";
    assert_cleaned(text, text);
}

static void what_steers_a_terminal_goes(void **state UNUSED)
{
    assert_cleaned("a\n\t\x1B[2J\x7F", "a???[2J?");
    assert_cleaned("\xC2\x9B.\xE2\x80\xA8.\xE2\x80\xAE.\xE2\x80\xAC", "?.?.?.?");
}

static void each_byte_of_no_character_goes(void **state UNUSED)
{
    assert_cleaned("\x80.\xFF.\xE9t\xC3\xA9", "?.?.?t\xC3\xA9");
    assert_cleaned("cut \xE7\x95", "cut ??");
    assert_cleaned("\xC0\xA2.\xE0\x80\xA2", "??.???");           /* a quote in too many bytes */
    assert_cleaned("\xED\xA0\x80.\xF4\x90\x80\x80", "???.????"); /* a surrogate; past the last */
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(characters_of_every_size_stay),
        cmocka_unit_test(what_steers_a_terminal_goes),
        cmocka_unit_test(each_byte_of_no_character_goes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
