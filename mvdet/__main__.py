from mvdet.commands.main import main

raise SystemExit(main())
