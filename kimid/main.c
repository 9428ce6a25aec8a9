/* main.c - kimid's command line. */
#include <pwd.h>
#include <sys/stat.h>

#include "base/log.h"
#include "kimid/daemon.h"
#include "kimid/options.h"

enum { EXIT_USAGE = 2 };

typedef struct command {
    bool help, version, plan, json;
} command;

static const kd_setting COMMAND_FLAGS[] = {
    {"plan", KD_SETTING_SWITCH, offsetof(command, plan), .help = "print the memory plan and exit"},
    {"json", KD_SETTING_SWITCH, offsetof(command, json), .help = "with --plan: print it as JSON"},
    {"version", KD_SETTING_SWITCH, offsetof(command, version), .help = "print the version and exit"},
    {"help", KD_SETTING_SWITCH, offsetof(command, help), .help = "print this and exit"},
    {0},
};

static const kd_setting FOLDER_SETTINGS[] = {
    {"state-dir", KD_SETTING_TEXT, offsetof(daemon_settings, store.state_dir),
     .help = "for sessions (default $XDG_STATE_HOME/kimid)"},
    {"cache-dir", KD_SETTING_TEXT, offsetof(daemon_settings, load.cache_dir),
     .help = "for what can be made again (default $XDG_CACHE_HOME/kimid)"},
    {0},
};

/* Fills in a folder that was not given, with `storage` to hold it. */
static int default_folder(const char **folder, const char *variable, const char *in_home, kd_buffer *storage,
                          kd_error *err) {
    if (*folder)
        return 0;
    const char *base = getenv(variable), *home = getenv("HOME");
    const struct passwd *user = home && *home ? NULL : getpwuid(getuid());
    home = user ? user->pw_dir : home;
    if (base && *base == '/')
        kd_buffer_printf(storage, "%s/kimid", base);
    else if (home && *home)
        kd_buffer_printf(storage, "%s/%s/kimid", home, in_home);
    else
        return kd_fail(err, -EINVAL, "this user has no home folder; give --state-dir and --cache-dir");
    *folder = storage->data;
    return storage->failed ? kd_no_memory(err) : 0;
}

static int print_plan(load_settings settings, bool as_json, kd_error *err) {
    settings.plan_only = true;
    KD_AUTO(loader) *l = NULL;
    KD_TRY(loader_open(&settings, &l, err));
    if (as_json) {
        json_auto_t *plan = loader_plan_json(l);
        if (!plan)
            return kd_no_memory(err);
        json_dumpf(plan, stdout, JSON_INDENT(2));
        putchar('\n');
    } else {
        KD_AUTO_BUFFER plan = {0};
        loader_plan_text(l, &plan);
        if (plan.failed)
            return kd_no_memory(err);
        fputs(kd_buffer_text(&plan), stdout);
    }
    return fflush(stdout) == 0 ? 0 : kd_fail_errno(err, "standard output");
}

static int run(const command *asked, daemon_settings settings, kd_error *err) {
    KD_AUTO_BUFFER state_dir = {0};
    KD_AUTO_BUFFER cache_dir = {0};
    KD_TRY(default_folder(&settings.store.state_dir, "XDG_STATE_HOME", ".local/state", &state_dir, err));
    KD_TRY(default_folder(&settings.load.cache_dir, "XDG_CACHE_HOME", ".cache", &cache_dir, err));
    settings.engine.cache_dir = settings.load.cache_dir;
    if (asked->plan)
        return print_plan(settings.load, asked->json, err);
    umask(077);
    return daemon_run(&settings, err);
}

static int read_command_line(const option_group *groups, const command *asked, int argc, char **argv, kd_error *err) {
    KD_TRY(options_set_defaults(groups, err));
    KD_TRY(options_read_flags(groups, argc, argv, err));
    return asked->json && !asked->plan ? kd_fail(err, -EINVAL, "--json goes with --plan") : 0;
}

int main(int argc, char **argv) {
    command asked = {0};
    daemon_settings settings = {0};
    const option_group groups[] = {
        {"Model", LOAD_SETTINGS, &settings.load},          {"Folders", FOLDER_SETTINGS, &settings},
        {NULL, STORE_SETTINGS, &settings.store},           {"Clients", SERVER_SETTINGS, &settings.server},
        {"Requests", SERVICE_SETTINGS, &settings.service}, {"Engine", ENGINE_SETTINGS, &settings.engine},
        {"Instead of serving", COMMAND_FLAGS, &asked},     {0},
    };
    kd_error err;
    if (read_command_line(groups, &asked, argc, argv, &err) < 0) {
        kd_log(KD_ERROR, "%s", err.message);
        return EXIT_USAGE;
    }
    if (asked.help) {
        puts("Usage: kimid [FLAG]...\nServes a Kimi model on a Unix socket, until SIGTERM or SIGINT.");
        options_print_help(groups, stdout);
    } else if (asked.version) {
        puts("kimid " KIMID_VERSION);
    } else if (run(&asked, settings, &err) < 0) {
        kd_log(KD_ERROR, "%s", err.message);
        return EXIT_FAILURE;
    }
    return EXIT_SUCCESS;
}
