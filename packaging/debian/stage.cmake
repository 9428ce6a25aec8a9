# Run by cpack on the staged files, for what Debian does otherwise than `cmake --install`.
set(root ${CPACK_TEMPORARY_DIRECTORY})
file(COPY ${root}/usr/share/kimid/kimid.conf DESTINATION ${root}/etc/kimid)
file(RENAME ${root}/usr/share/zsh/site-functions ${root}/usr/share/zsh/vendor-completions)
execute_process(COMMAND gzip -9nr ${root}/usr/share/man COMMAND_ERROR_IS_FATAL ANY)
execute_process(COMMAND chmod -R go+rX ${root} COMMAND_ERROR_IS_FATAL ANY)
