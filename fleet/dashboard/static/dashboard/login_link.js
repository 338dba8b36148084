// Spends a login link. A chat's preview runs no script, and a browser that only loads ahead waits to be shown.
const logIn = () => document.querySelector("form").submit();
if (document.prerendering) document.addEventListener("prerenderingchange", logIn);
else logIn();
